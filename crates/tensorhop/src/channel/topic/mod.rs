//! The topic: one list of messages, and for each subscription a cursor into it.
//!
//! A message is listed once, however many read it. So one committed step gives it to every
//! subscription or to none, and all see the same order. A backlog is the part of the list after its
//! cursor, and a message leaves the list once every cursor has passed it.

pub(crate) mod handle;
pub(crate) mod layout;
pub(crate) mod subscription;
pub(crate) mod trimming;
