//! What the drop-in's locks, conditions, barriers and shared values are made of.

pub mod primitives;
pub mod semlock;
