//! The processes of a heap: joining, forking, exiting and dying.

pub(crate) mod exit;
pub(super) mod fork;
pub(crate) mod membership;
pub(super) mod reaper;
pub(crate) mod status;
