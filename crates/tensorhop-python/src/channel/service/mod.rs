//! The service, its calls and its servers.

pub mod handle;
pub mod pending;
pub mod server;
pub mod tracker;
