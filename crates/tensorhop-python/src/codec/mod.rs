//! From Python objects to messages, and back.

pub mod decode;
pub mod encode;
pub mod frameworks;
pub mod graph;
pub mod keys;
pub mod objects;
pub mod pieces;
pub mod reducer_filter;
pub mod segments;
pub mod sending;
pub mod sharing;
pub mod usual;
