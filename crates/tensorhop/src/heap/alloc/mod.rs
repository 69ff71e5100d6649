//! Finding memory for blocks, and giving it back to the system.

pub(super) mod arena_choice;
pub(super) mod blocks;
pub(super) mod chunks;
pub(super) mod extents;
pub(super) mod growth;
pub(super) mod shortage;
pub(super) mod trimming;
