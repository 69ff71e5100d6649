//! CUDA devices, and the guard against using them after a fork.
//!
//! The driver is loaded on first use, so a program runs the same on a machine without one.

pub(crate) mod answering;
pub(crate) mod borrowing;
pub(crate) mod capture;
pub(crate) mod chunk;
mod counting;
pub(crate) mod device;
mod driver;
pub(crate) mod exit;
pub(crate) mod fence;
pub(crate) mod gather;
pub(crate) mod guard;
mod idle;
pub(crate) mod lease;
pub(crate) mod loan;
mod mailbox;
pub(crate) mod mapping;
mod marks;
mod nvml;
pub(crate) mod pool;
mod release;
pub(crate) mod stream;
mod trigger;
pub(crate) mod upkeep;

pub use counting::device_count;
pub use device::{current_device, set_device};

/// Keeps a framework's memory allocated. It is dropped under no lock, on any thread.
#[doc(hidden)]
pub type Keepalive = Box<dyn Send + Sync>;
