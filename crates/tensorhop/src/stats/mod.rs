//! Figures about heaps and the channels in them.

pub(crate) mod census;
