//! All that the binding knows of PyTorch.

mod access;
pub mod capture;
pub mod exchange;
pub mod guard;
mod moving;
mod notes;
pub mod outgoing;
pub mod reading;
pub mod storage;
