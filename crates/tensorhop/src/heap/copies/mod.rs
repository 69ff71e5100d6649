//! Making a received block behave as private memory.

pub(crate) mod overlay;
pub(super) mod overlay_windows;
pub(crate) mod private;
pub(crate) mod window;
