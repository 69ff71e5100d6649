//! The layout changes only with its version, and processes of two versions refuse each other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::messages::*;
use super::processes::{BUDGET, isolated};
use crate::heap::Heap;
use crate::heap::layout::VERSION;
use crate::raw::{self, Keeper, Ticket};
use crate::{Error, Latest, Queue, Result};

const FINGERPRINTS: [(u32, u64); 2] = [(4, 0xf302_26b7_9256_3d37), (5, 0xd74d_3d24_83a2_ad16)];

/// Their `repr(C)` structures are for other libraries, or for tests.
const NOT_SHARED: [&str; 5] =
    ["cuda/driver.rs", "shm/models.rs", "sys/libraries.rs", "tensor/dlpack.rs", "tests"];

/// What two processes must agree on, beyond structures, kinds and the constants that those name.
/// Each is a file, and how a definition starts there.
const ALSO_SHARED: &[(&str, &[&str])] = &[
    ("channel/queue/handle.rs", &["const DROPS_OLDEST", "const PINS", "const COUNTS_TASKS"]),
    ("channel/queue/handle.rs", &["const LIKE_A_PIPE", "const LIMIT_IS_ADVICE"]),
    ("channel/service/layout.rs", &["const REQUEST", "const REPLY", "const HAS_LEFT"]),
    ("channel/service/layout.rs", &["enum Phase"]),
    ("channel/queue/readiness.rs", &["const UNREADABLE", "const READABLE", "const UNKNOWN"]),
    ("channel/store/entry.rs", &["fn new"]),
    ("channel/store/layout.rs", &["const VACANT", "const VACATED", "enum Role", "impl Role"]),
    ("channel/store/search.rs", &["fn at", "fn probes"]),
    ("heap/usage.rs", &["const IS_FROZEN"]),
    ("message/frozen/format.rs", &["const ALIGN", "impl RecordStart", "impl Root"]),
    ("cuda/fence.rs", &["const FAILED"]),
    ("heap/alloc/extents.rs", &["fn class_of"]),
    ("heap/layout.rs", &["const MAGIC", "const HOLD_BITS", "const IS_MEMBER", "impl Taken"]),
    ("heap/members/membership.rs", &["const USES_CUDA", "const IMMORTAL", "const IS_EXITING"]),
    ("heap/members/membership.rs", &["const STATE_BITS", "const HAS_NO_LOCK"]),
    ("heap/members/status.rs", &["const IS_WAITING", "enum Operation"]),
    ("heap/tables.rs", &["fn lay_out", "fn headers_len"]),
    ("link/ticket.rs", &["const IS_TICKET"]),
    ("message/body.rs", &["fn write", "const SHORT_WORD", "const SHORT_INT"]),
    ("message/header.rs", &["fn write"]),
    ("message/manifest.rs", &["fn part", "fn tensor"]),
    ("sync/barrier.rs", &["const FILLING", "const PASSING", "const RESETTING", "const BROKEN"]),
    ("sync/waiters.rs", &["fn pack"]),
];

type Words = Vec<String>;

/// Splits source into names, numbers and signs, without comments, visibility or trailing commas.
fn words(source: &str) -> Words {
    let code =
        Vec::from_iter(source.lines().map(|line| line.split("//").next().unwrap())).join(" ");
    let code = ["pub(crate)", "pub(super)", "pub(in crate::heap)"]
        .iter()
        .fold(code, |code, visibility| code.replace(visibility, ""));
    let (mut words, mut is_in_word) = (Words::new(), false);
    for sign in code.chars() {
        let is_letter = sign.is_alphanumeric() || sign == '_';
        if ")]}".contains(sign) {
            words.pop_if(|last| last == ",");
        }
        match words.last_mut() {
            Some(word) if is_letter && is_in_word => word.push(sign),
            _ if sign.is_whitespace() => {}
            _ => words.push(sign.into()),
        }
        is_in_word = is_letter;
    }
    words.retain(|word| word != "pub");
    words
}

/// Each definition in `source` that begins with `start`, up to its `;` or its closing brace.
fn definitions<'a>(source: &'a [String], start: &str) -> Vec<&'a [String]> {
    let start = words(start);
    let whole = |rest: &'a [String]| {
        let mut depth = 0;
        let end = rest.iter().position(|word| {
            depth += i32::from("([{".contains(&**word)) - i32::from(")]}".contains(&**word));
            depth < 0 || depth == 0 && (word == ";" || word == "}")
        });
        &rest[..=end.unwrap_or(rest.len() - 1)]
    };
    let all = (0..source.len()).map(|at| &source[at..]);
    all.filter(|rest| rest.starts_with(&start)).map(whole).collect()
}

/// The words of each source file, by its path under `src`.
fn sources() -> BTreeMap<String, Words> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut pending, mut found) = (vec![root.clone()], BTreeMap::new());
    while let Some(path) = pending.pop() {
        let name = path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
        if NOT_SHARED.contains(&&*name) {
        } else if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if name.ends_with(".rs") {
            found.insert(name, words(&std::fs::read_to_string(path).unwrap()));
        }
    }
    found
}

/// Each `const NAME: Kind = Kind::new(number, traits);`.
fn kinds(sources: &BTreeMap<String, Words>) -> Vec<&[String]> {
    let is_kind = |file: &str, of: &str| of == "Kind" || file == "heap/kind.rs" && of == "Self";
    let in_each = sources.iter().flat_map(|(file, source)| {
        let constants = definitions(source, "const").into_iter();
        constants.filter(move |it| it.len() > 3 && it[2] == ":" && is_kind(file, &it[3]))
    });
    in_each.collect()
}

/// Every definition that is part of the layout.
fn layout(sources: &BTreeMap<String, Words>) -> BTreeSet<String> {
    let mut pending = kinds(sources);
    for start in ["#[repr(C", "#[repr(transparent"] {
        pending.extend(sources.values().flat_map(|source| definitions(source, start)));
    }
    for &(file, starts) in ALSO_SHARED {
        for start in starts {
            let found = definitions(sources.get(file).map_or(&[], |source| source), start);
            assert_eq!(found.len(), 1, "`{start}` is not once in {file}: mend ALSO_SHARED");
            pending.extend(found);
        }
    }
    let constants = Vec::from_iter(sources.values().flat_map(|it| definitions(it, "const")));
    let mut all = BTreeSet::new();
    while let Some(definition) = pending.pop() {
        if all.insert(definition.join(" ")) {
            let is_name = |name: &String| name.len() > 1 && *name == name.to_uppercase();
            let is_named = |it: &&[String]| is_name(&it[1]) && definition.contains(&it[1]);
            pending.extend(constants.iter().copied().filter(is_named));
        }
    }
    all
}

/// FNV-1a, which unlike the standard hasher is the same in every release of Rust.
fn fingerprint(sources: &BTreeMap<String, Words>) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    layout(sources).iter().flat_map(|text| text.bytes()).fold(0xcbf2_9ce4_8422_2325, step)
}

#[test]
fn the_layout_is_that_of_its_version() {
    let found = fingerprint(&sources());
    assert!(
        FINGERPRINTS.last() == Some(&(VERSION, found))
            && FINGERPRINTS.is_sorted_by(|a, b| a.0 < b.0),
        "the shared structures, kinds and message format have the fingerprint {found:#018x}, which \
         is not that of layout {VERSION}. Two builds that differ in them would damage each other's \
         heaps. Raise VERSION in heap/layout.rs, and add it with this fingerprint to FINGERPRINTS \
         in {}. Replace the last entry instead only if no release has that version, or if the \
         change, such as a new name, alters no byte and no meaning.",
        file!()
    );
}

#[test]
fn the_fingerprint_follows_the_layout_and_nothing_else() {
    let sources = sources();
    let before = fingerprint(&sources);
    let notices = |file: &str, from: &str, to: &str| {
        let (mut changed, from) = (sources.clone(), words(from).join(" "));
        let text = changed.remove(file).unwrap_or_default().join(" ");
        assert!(text.contains(&from), "{file} has no `{from}`");
        changed.insert(file.into(), words(&text.replacen(&from, to, 1)));
        fingerprint(&changed) != before
    };
    assert!(notices("heap/layout.rs", "refs: U32", "refs: U64"));
    assert!(notices("heap/layout.rs", "CLASSES: usize =", "CLASSES: usize = 64 +"));
    assert!(notices("heap/kind.rs", "OWNS_LIST: u32 =", "OWNS_LIST: u32 = 1 +"));
    assert!(notices("message/header.rs", "IS_PAYLOAD | OWNS_ATTACHMENTS", "IS_PAYLOAD"));
    assert!(notices("message/body.rs", "=> (3,", "=> (99,"));
    assert!(notices("new.rs", "", "#[repr(C)] struct New(U32);"));
    assert!(notices("new.rs", "", "const NEW: Kind = Kind::new(99, 0);"));
    assert!(!notices("heap/layout.rs", "refs: U32,", "/// More.\n pub(super) refs:\nU32,"));
    assert!(!notices("new.rs", "", "struct Private(u32); const LIMIT: u32 = 4;"));
}

#[test]
fn no_two_kinds_have_the_same_number() {
    let (sources, mut names) = (sources(), BTreeMap::new());
    for kind in kinds(&sources) {
        let number = kind.iter().skip_while(|word| *word != "(").nth(1);
        let number: u8 =
            number.and_then(|it| it.parse().ok()).expect("a kind's number is a literal");
        if let Some(other) = names.insert(number, &kind[1]) {
            panic!("{other} and {} are both kind {number}: give the newer a free one", kind[1]);
        }
    }
    let calls = sources.values().map(|source| definitions(source, "Kind::new").len());
    let in_kind_rs = definitions(&sources["heap/kind.rs"], "Self::new").len();
    assert_eq!(names.len(), calls.sum::<usize>() + in_kind_rs, "a kind is not a constant");
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, version: u32) {
    let error = outcome.err().expect("it was accepted");
    assert!(
        matches!(error, Error::Layout { ours: VERSION, theirs } if theirs == version),
        "{error}"
    );
}

#[test]
fn heaps_and_names_of_another_version_are_refused() {
    isolated(|| {
        let (heap, name) = (home(), format!("tensorhop-test-{}", std::process::id()));
        let _queue = Queue::builder().name(&name).create().unwrap();
        for version in [VERSION - 1, VERSION + 1] {
            heap.header().version.init(version);
            assert_refused(Heap::join(descriptors_of(&heap), &forever()), version);
            assert_refused(Queue::open(&name, None), version);
            assert_refused(Latest::open(&name, None), version);
        }
        // Another version's header need have nothing else in common with this one's.
        let other = Heap::create(BUDGET).unwrap();
        other.header().version.init(2);
        other.header().arenas.init(0);
        assert_refused(Heap::join(descriptors_of(&other), &forever()), 2);
    });
}

#[test]
fn tickets_of_another_version_are_refused_whatever_their_length() {
    isolated(|| {
        let ticket = Ticket::issue(&block(64), Keeper::Sender, &forever()).unwrap();
        for (version, len) in [(VERSION - 1, 24), (VERSION + 1, 4), (VERSION + 1, 100)] {
            let mut bytes = [&version.to_ne_bytes(), &ticket.to_bytes()[4..]].concat();
            bytes.resize(len, 0);
            assert_refused(Ticket::parse(&bytes), version);
            assert_refused(raw::receive(&bytes, &forever()), version);
            assert_refused(raw::spend(&bytes, &forever()), version);
        }
        raw::redeem(&ticket, &forever()).unwrap();
    });
}
