//! Queues, latest values, stores, services and frozen containers.

pub mod base;
pub mod calling;
pub mod freezer;
pub mod frozen;
pub mod queue;
pub mod service;
pub mod serving;
pub mod status;
pub mod store;
