//! Messages that travel through somebody else's pipe or pickle.

pub mod pipes;
pub mod small;
pub mod tickets;
mod wire;
