//! The channels of the Rust API, which carry [`Value`](crate::Value)s.

pub(crate) mod builder;
pub(crate) mod latest;
pub(crate) mod queue;
pub(crate) mod service;
pub(crate) mod store;
pub(crate) mod topic;
