//! Request and reply. A call is one block that its caller and its server both hold, so the death of
//! either frees what is left of it, and the other can tell from it how far the call had got.

mod backlog;
pub(crate) mod client;
pub(crate) mod handle;
mod headroom;
pub(crate) mod layout;
pub(crate) mod roster;
pub(crate) mod server;
pub(crate) mod tracker;
pub(crate) mod window;
