//! Frozen containers: many read-only items, packed once, and read with no lock.
#![allow(missing_docs)]

pub(crate) mod building;
mod format;
pub(crate) mod reading;
