//! From a message, or an item of a frozen container, to a Python object.

use std::hash::BuildHasher;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;
use tensorhop::Error;
use tensorhop::raw::{Contents, Deadline, Delivery, Frozen, Item, MAX_DEPTH, Reader, Token};

use super::{frameworks, objects};
use crate::runtime::cached::{Cached, intern};
use crate::runtime::call::{Call, hooks};
use crate::runtime::meter::Side;

/// The `str` of each of a frozen container's words that has been met.
pub struct Words(Box<[Cached]>);

impl Words {
    pub fn of(frozen: &Frozen) -> Self {
        Self((0..frozen.word_count()).map(|_| Cached::new()).collect())
    }
}

#[inline]
pub fn decode<'py>(call: &Call<'py>, delivery: &mut Delivery) -> PyResult<Bound<'py, PyAny>> {
    open(call, |deadline| delivery.open(deadline))
}

/// The object in the message that `contents` opens.
#[inline]
pub fn open<'py>(
    call: &Call<'py>,
    contents: impl FnOnce(&Deadline<'_>) -> tensorhop::Result<Contents>,
) -> PyResult<Bound<'py, PyAny>> {
    let (mut stopwatch, waited) = (call.meter.map(Side::begin_message), call.waited_nanos.get());
    let contents = call.run(contents)?;
    if let Some(stopwatch) = &mut stopwatch {
        stopwatch.set_size(contents.bytes());
    }
    let object = build(call, contents)?;
    if let Some(stopwatch) = stopwatch {
        stopwatch.stop(call.waited_nanos.get() - waited);
    }
    Ok(object)
}

#[inline]
pub fn build<'py>(call: &Call<'py>, contents: Contents) -> PyResult<Bound<'py, PyAny>> {
    build_with(call, contents, None)
}

#[inline]
fn build_with<'py>(
    call: &Call<'py>,
    mut contents: Contents,
    words: Option<(&Frozen, &Words)>,
) -> PyResult<Bound<'py, PyAny>> {
    // A message opens even if pinning it has failed.
    call.raise_if_interrupted()?;
    let tensors = &frameworks::build_all(call, std::mem::take(&mut contents.tensors))?;
    Decoder::new(call, contents.body(), tensors, words).read(0)
}

/// The item of a frozen container that has this number.
#[inline]
pub fn item<'py>(
    call: &Call<'py>,
    frozen: &Frozen,
    words: &Words,
    number: usize,
) -> PyResult<Bound<'py, PyAny>> {
    let words = Some((frozen, words));
    match call.check(frozen.item(number))? {
        Item::Plain(body) => Decoder::new(call, body, &[], words).read(0),
        Item::WithTensors(contents) => build_with(call, *contents, words),
    }
}

/// `pickle.loads`.
pub fn unpickler(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static LOADS: Cached = Cached::new();
    LOADS.import(py, "pickle", "loads")
}

pub fn unpickle<'py>(py: Python<'py>, pickle: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    unpickler(py)?.call1((PyBytes::new(py, pickle),))
}

/// Messages repeat their keys, and a `str` that is used again needs no allocation and no new hash.
#[inline]
fn recent_key<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    const PLACES: usize = 1024;
    const LONGEST: usize = 128;
    static RECENT: Cached<Py<PyList>> = Cached::new();
    let make = || Ok(PyList::new(py, std::iter::repeat_n(intern!(py, ""), PLACES))?.unbind());
    let recent = RECENT.get_or_make(py, make)?.bind(py);
    let place = FxBuildHasher.hash_one(bytes) as usize % PLACES;
    let known = recent.get_item(place)?;
    if known.cast_exact::<PyString>()?.to_str()?.as_bytes() == bytes {
        return Ok(known);
    }
    let key = PyString::from_bytes(py, bytes)?.into_any();
    if bytes.len() <= LONGEST {
        recent.set_item(place, &key)?;
    }
    Ok(key)
}

struct Decoder<'a, 'py> {
    call: &'a Call<'py>,
    body: Reader<'a>,
    tensors: &'a [Bound<'py, PyAny>],
    words: Option<(&'a Frozen, &'a Words)>,
    /// Each `str`, `bytes`, function and class so far.
    texts: SmallVec<[Bound<'py, PyAny>; 16]>,
    /// The addresses of the classes among those that are known to have no `__setstate__`.
    plain_classes: SmallVec<[usize; 4]>,
}

impl<'a, 'py> Decoder<'a, 'py> {
    #[inline]
    fn new(
        call: &'a Call<'py>,
        body: Reader<'a>,
        tensors: &'a [Bound<'py, PyAny>],
        words: Option<(&'a Frozen, &'a Words)>,
    ) -> Self {
        Self { call, body, tensors, words, texts: SmallVec::new(), plain_classes: SmallVec::new() }
    }

    fn object(&mut self, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let (py, class) = (self.call.py, self.read(depth)?);
        let Ok(Token::Tuple(len)) = self.body.token() else { return self.malformed() };
        let mut arguments = self.items(len, depth)?;
        arguments.insert(0, class.clone());
        let object = class.call_method1(intern!(py, "__new__"), PyTuple::new(py, arguments)?)?;
        if let Ok(Token::Map(len)) = self.body.token() {
            for _ in 0..len {
                object.set_item(self.read(depth + 1)?, self.read(depth + 1)?)?;
            }
        }
        let state = self.read(depth)?.cast_into::<PyDict>().ok().filter(|it| !it.is_empty());
        let Some(state) = state else { return Ok(object) };
        if !self.plain_classes.contains(&(class.as_ptr() as usize)) {
            // The receiver's class may be a later version of the sender's.
            if let Some(own) = object.getattr_opt(intern!(py, "__setstate__"))? {
                return own.call1((state,)).and(Ok(object));
            }
            self.plain_classes.push(class.as_ptr() as usize);
        }
        objects::restore(&object, &state).and(Ok(object))
    }

    #[cold]
    fn malformed(&self) -> PyResult<Bound<'py, PyAny>> {
        self.call.check(Err(Error::Corrupt("a message is malformed")))
    }

    #[inline]
    fn remember(&mut self, text: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.texts.push(text.clone());
        Ok(text)
    }

    #[inline]
    fn word(&self, index: usize) -> PyResult<Bound<'py, PyAny>> {
        let found = self.words.and_then(|(frozen, words)| Some((frozen, words.0.get(index)?)));
        let (py, Some((frozen, cell))) = (self.call.py, found) else { return self.malformed() };
        let make = || Ok(PyString::from_bytes(py, self.call.check(frozen.word(index))?)?.into());
        Ok(cell.get_or_make(py, make)?.bind(py).clone())
    }

    #[inline]
    fn key(&mut self, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let mut ahead = Reader(self.body.0);
        let Ok(Token::Str(bytes)) = ahead.token() else { return self.read(depth) };
        self.body = ahead;
        self.remember(recent_key(self.call.py, bytes)?)
    }

    fn items(&mut self, len: usize, depth: usize) -> PyResult<SmallVec<[Bound<'py, PyAny>; 8]>> {
        let mut items = SmallVec::new();
        for _ in 0..len {
            items.push(self.read(depth + 1)?);
        }
        Ok(items)
    }

    fn read(&mut self, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let (py, Ok(token)) = (self.call.py, self.body.token()) else { return self.malformed() };
        match token {
            Token::None => Ok(py.None().into_bound(py)),
            Token::Bool(flag) => flag.into_bound_py_any(py),
            Token::Int(number) => number.into_bound_py_any(py),
            Token::Float(number) => number.into_bound_py_any(py),
            Token::Str(bytes) => self.remember(PyString::from_bytes(py, bytes)?.into_any()),
            Token::Word(index) => self.remember(self.word(index)?),
            Token::Bytes(bytes) => self.remember(PyBytes::new(py, bytes).into_any()),
            Token::LongBytes(index) => match self.tensors.get(index) {
                Some(view) => self.remember(view.call_method0(intern!(py, "tobytes"))?),
                None => self.malformed(),
            },
            Token::Repeat(index) => {
                self.texts.get(index).cloned().map_or_else(|| self.malformed(), Ok)
            }
            Token::Tensor(index) => {
                self.tensors.get(index).cloned().map_or_else(|| self.malformed(), Ok)
            }
            Token::BigInt(_) => self.malformed(),
            _ if depth > MAX_DEPTH => self.malformed(),
            Token::Named => {
                let (module, name) = (self.read(depth + 1)?, self.read(depth + 1)?);
                self.remember(objects::find(module.cast()?, name.cast()?)?)
            }
            Token::Object => self.object(depth + 1),
            Token::List(len) => Ok(PyList::new(py, self.items(len, depth)?)?.into_any()),
            Token::Tuple(len) => Ok(PyTuple::new(py, self.items(len, depth)?)?.into_any()),
            Token::Map(len) => {
                let dict = PyDict::new(py);
                for _ in 0..len {
                    dict.set_item(self.key(depth + 1)?, self.read(depth + 1)?)?;
                }
                Ok(dict.into_any())
            }
            Token::Frozen(len) => {
                let segments = PyList::new(py, self.items(len, depth)?)?;
                hooks(py)?.call_method1(intern!(py, "frozen"), (segments,))
            }
            Token::Pickle(pickle) if self.tensors.is_empty() => unpickle(py, pickle),
            Token::Pickle(pickle) => hooks(py)?.call_method1(
                intern!(py, "loads"),
                (PyBytes::new(py, pickle), PyList::new(py, self.tensors)?),
            ),
        }
    }
}
