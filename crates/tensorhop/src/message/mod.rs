//! Messages: their format, and the one way to make and to open each, whatever carries it.

pub(crate) mod body;
mod bridge;
pub(crate) mod fences;
pub(crate) mod frozen;
pub(crate) mod header;
pub(crate) mod manifest;
pub(crate) mod open;
pub(crate) mod seal;
pub(crate) mod value;

use std::sync::Arc;

use self::manifest::Part;
use crate::error::Result;
use crate::tensor::memory::{Device, Memory};

/// Opens a manifest as a receiver does, with 4 KiB standing in for each block, and reads its
/// tensors and its body.
pub(crate) fn parse_untrusted(bytes: &[u8]) -> Result<value::Value> {
    let block = Arc::new(Memory::zeroed(4096)?);
    let open = |part| match part {
        Part::Inline | Part::Copied { .. } => Ok(block.clone()),
        Part::Shared { len, .. } | Part::Foreign { len, .. } => {
            Memory::zeroed(4096)?.cut_to(len).map(Arc::new)
        }
        Part::Nowhere(_) => Ok(Arc::new(Memory::nothing(Device::Cpu))),
    };
    let contents = open::Contents::new(bytes.into(), false, |_| Ok(()), open)?;
    for tensor in contents.tensors.iter().filter(|tensor| tensor.layout.bytes() <= 1 << 16) {
        tensor.to_bytes()?;
    }
    value::Value::decode(&contents)
}
