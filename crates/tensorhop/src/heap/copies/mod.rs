//! Making a received block behave as private memory.
//!
//! | who reads it | how it is seen |
//! |---|---|
//! | One process | Where it lies, through a shared view: `received.rs`, and `forked.rs` after a fork |
//! | Many | Through copy-on-write mappings that are kept: `overlay.rs` |
//! | Many, if it is large or those are taken | Through a copy-on-write mapping of its own: `window.rs` |

pub(crate) mod count;
mod forked;
pub(crate) mod overlay;
pub(super) mod overlay_windows;
pub(crate) mod received;
mod runs;
pub(crate) mod window;
