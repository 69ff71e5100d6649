//! The queue: messages in order, each to one receiver.

pub(crate) mod handle;
pub(crate) mod limits;
pub(crate) mod readiness;
pub(crate) mod receiving;
