//! All that the binding knows of PyTorch.

mod access;
pub mod cuda;
pub mod exchange;
pub mod guard;
mod moving;
mod notes;
pub mod outgoing;
pub mod reading;
pub mod storage;
