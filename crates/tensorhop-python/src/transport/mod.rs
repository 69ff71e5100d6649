//! Messages that travel through somebody else's pipe or pickle.

pub mod pipes;
pub mod tickets;
mod wire;
