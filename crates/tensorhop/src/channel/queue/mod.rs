//! The queue. Its messages are the holds in its list, oldest first, so one committed step puts or
//! takes a whole message with all its tensors, and an abandoned queue frees them.

pub(crate) mod handle;
pub(crate) mod limits;
mod promises;
mod readiness;
pub(crate) mod receiving;
mod sending;
