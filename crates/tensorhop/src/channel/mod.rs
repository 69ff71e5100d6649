//! The channels that carry messages.

pub(crate) mod api;
pub(crate) mod base;
pub(crate) mod bound;
pub(crate) mod latest;
pub(crate) mod open;
pub(crate) mod queue;
pub(crate) mod reclaim;
pub(crate) mod service;
pub(crate) mod store;
pub(crate) mod topic;
pub(crate) mod watch;
