//! The store: values by key, which readers find and keep without a lock.

mod change;
pub(crate) mod claim;
mod entry;
pub(crate) mod handle;
mod layout;
pub(crate) mod pins;
mod search;
