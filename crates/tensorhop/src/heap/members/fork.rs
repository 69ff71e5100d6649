//! Giving a forked child its own holds.
//!
//! The parent registers the child and copies its holds before the fork, so the child never reaches
//! a block that it does not hold. The child's byte is locked through a descriptor that both have
//! at the fork and that the parent then closes: if the fork fails, the child is simply dead. A parent
//! without descriptors has to find that out by other means, and say so in the child's seat.
//!
//! A child that was not registered, because no handler ran or no seat was left, gives up the holds
//! that it inherited, since they are its parent's.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix::process::{Pid, getpid, getppid};

use super::membership::{Child, IMMORTAL};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::alloc::arena_choice::NO_ARENA;
use crate::heap::layout::{IS_MEMBER, arena_of_hold};
use crate::heap::state::{BATCH, Heap};
use crate::report::{NOT_FREED, OrReport};
use crate::sys::fork::{self, Guarded, Hooks};
use crate::sys::liveness::{self, ForkToken};

/// A parent that never waits would never reap, and its ended children's holds would pile up. So it
/// reaps whenever it has made this many since the last time, with each child counting for some.
const HOLDS_BETWEEN_REAPS: usize = 16 << 10;
const HOLDS_PER_CHILD: usize = 256;

static HOOKS: Hooks = Hooks { prepare, parent, child };
/// Every heap that a fork must look after, including those still being joined.
static WATCHED: Guarded<Vec<Weak<Heap>>> = Guarded::new(Vec::new());
static UNDER_WAY: Guarded<Vec<(Arc<Heap>, Result<ChildMember>)>> = Guarded::new(Vec::new());

struct ChildMember {
    member: Child,
    /// The parent's pid, and its namespace.
    parent: (Pid, u32),
    /// For a child that has no lock. It keeps this until it has written its pid.
    token: Option<ForkToken>,
    /// The child's record for each of the parent's slots.
    records: Vec<u32>,
}

pub(in crate::heap) fn watch(heap: &Arc<Heap>) {
    fork::register(&HOOKS);
    let mut watched = WATCHED.lock();
    watched.retain(|heap| heap.strong_count() != 0);
    watched.push(Arc::downgrade(heap));
}

fn register_child(heap: &Heap) -> Result<ChildMember> {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    let deadline = Deadline::after(None);
    let count = heap.local_holds.lock().slots.len() + HOLDS_PER_CHILD;
    if MADE.fetch_add(count, Relaxed) >= HOLDS_BETWEEN_REAPS {
        MADE.store(count, Relaxed);
        heap.reap(&Deadline::immediate()).or_report(NOT_FREED);
    }
    let member = heap.add_child(&deadline)?;
    let owner = member.serial | IS_MEMBER;
    // The gate is closed, so the slots stay as they are.
    let slots = heap.local_holds.lock().slots.clone();
    let mut inherited: Vec<_> =
        (0..slots.len()).filter(|&at| slots[at].record != 0 && slots[at].is_inherited).collect();
    let arena = |&at: &usize| arena_of_hold(slots[at].record);
    inherited.sort_by_key(arena);
    let mut records = vec![0; slots.len()];
    for batch in inherited.chunk_by(|a, b| arena(a) == arena(b)).flat_map(|run| run.chunks(BATCH)) {
        let mut txn = heap.begin(arena(&batch[0]), &deadline)?;
        for &at in batch {
            records[at] = txn.attach(owner, heap.hold(slots[at].record)?.block.get())?;
            txn.commit();
        }
    }
    let token = member.description.is_none().then(ForkToken::new).flatten();
    Ok(ChildMember { member, token, parent: (getpid(), heap.pid_namespace()), records })
}

fn watched() -> Vec<Arc<Heap>> {
    WATCHED.lock().iter().filter_map(Weak::upgrade).collect()
}

fn prepare() {
    let plans = watched().into_iter().map(|heap| {
        let registered = heap.serial().and_then(|_| register_child(&heap));
        if registered.is_err() {
            // A fork cannot be refused. The child's tensors stay right if these holds never go.
            heap.mark(IMMORTAL);
            heap.local_holds.lock().slots.iter_mut().for_each(|slot| slot.record = 0);
        }
        (heap, registered)
    });
    *UNDER_WAY.lock() = plans.collect();
}

fn parent() {
    for (heap, registered) in std::mem::take(&mut *UNDER_WAY.lock()) {
        if let Ok(ChildMember { member, parent, token: Some(token), .. }) = &registered
            && token.is_only_here()
        {
            heap.header().seats[member.seat].end_unless_identified(member.serial, parent.1);
        }
        registered.or_report(
            "a forked child could not be registered, so its tensorhop calls will raise, and what \
             this process holds now stays allocated for as long as the heap lasts",
        );
    }
}

fn child() {
    let mut plans = std::mem::take(&mut *UNDER_WAY.lock());
    for heap in watched() {
        // The parent's page is not mapped here, and its address may be reused.
        std::mem::forget(heap.presence.lock().take());
        heap.serial.store(0, Relaxed);
        heap.seat.store(usize::MAX, Relaxed);
        heap.own_arena.store(NO_ARENA, Relaxed);
        heap.local_holds.lock().forget_dropped();
        heap.mapping.borrowers.forget();
        heap.unmap_beyond(0);
        let plan = plans.iter().position(|(planned, _)| Arc::ptr_eq(planned, &heap));
        match plan.map(|at| plans.swap_remove(at).1) {
            Some(Ok(registered)) => become_member(&heap, registered),
            _ => heap.local_holds.lock().slots.iter_mut().for_each(|slot| slot.record = 0),
        }
    }
}

fn become_member(heap: &Heap, ChildMember { member, parent, token, records }: ChildMember) {
    for (slot, record) in heap.local_holds.lock().slots.iter_mut().zip(records) {
        slot.record = record;
    }
    // A parent in another namespace has no pid here.
    let is_beside_parent = getppid() == Some(parent.0);
    let pid_namespace = if is_beside_parent { parent.1 } else { liveness::pid_namespace() };
    heap.header().seats[member.seat].identify(pid_namespace);
    drop(token);
    heap.seat.store(member.seat, Relaxed);
    match member.description.map(liveness::tie_to_address_space).transpose() {
        Ok(presence) => {
            *heap.presence.lock() = presence;
            heap.serial.store(member.serial, Relaxed);
        }
        Err(_) => heap.mark(IMMORTAL),
    }
}
