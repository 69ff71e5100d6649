//! The heap: one sparse `memfd` that a family of processes shares, and its bookkeeping.
#![allow(missing_docs)]

mod alloc;
pub(crate) mod copies;
pub(crate) mod descriptors;
pub(crate) mod holds;
pub(crate) mod joined;
pub(crate) mod kind;
pub(crate) mod layout;
pub(crate) mod mapped;
pub(crate) mod members;
pub(crate) mod registry;
pub(crate) mod state;
pub(crate) mod tables;
pub(crate) mod txn;
pub(crate) mod upkeep;
pub(crate) mod usage;

#[cfg(all(test, not(loom)))]
pub(crate) mod audit;

pub use self::holds::hold::Hold;
pub use self::state::Heap;
pub(crate) use self::state::{BATCH, LARGE_BLOCK};
