//! Queues, topics, latest values, stores, services and frozen containers.

pub mod base;
pub mod event;
pub mod freezer;
pub mod frozen;
pub mod latest;
pub mod queue;
pub mod receiver;
pub mod service;
pub mod status;
pub mod store;
pub mod topic;
