//! Making a received block behave as private memory.
//!
//! | who reads it | how it is seen |
//! |---|---|
//! | One process | Where it lies, through a shared view: `received.rs`, and `forked.rs` after a fork |
//! | Many, once each | Through a copy-on-write mapping of its own: `window.rs` |
//! | Many, again and again | Through copy-on-write mappings that are kept: `overlay.rs` |

pub(crate) mod count;
mod forked;
pub(crate) mod overlay;
pub(super) mod overlay_windows;
pub(crate) mod received;
mod runs;
pub(crate) mod window;
