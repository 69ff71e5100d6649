//! Who owns each block, and so when it is freed.

pub(super) mod attachments;
pub(super) mod hold;
pub(crate) mod list;
pub(super) mod local;
pub(super) mod ownership;
