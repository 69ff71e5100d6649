//! Synchronisation that no death can wedge. Each kind travels as a ticket for its `hold`, from which
//! `attach` makes another handle.
#![allow(missing_docs)]

mod bare;
pub(crate) mod barrier;
pub(crate) mod condition;
pub(crate) mod event;
pub(crate) mod lock;
pub(crate) mod semaphore;
mod sleeping;
pub(crate) mod storage;
pub(crate) mod waiters;
