//! A mapped file whose structures are reached by checked offsets.
#![allow(unsafe_code)]

use super::fields::Shared;
use crate::error::{Error, Result};
use crate::sys::sparse::SparseMapping;

pub struct Region {
    pub(crate) mapping: SparseMapping,
}

impl Region {
    /// The structure at `offset`, whose part of the file then stays mapped.
    #[inline]
    pub(crate) fn at<T: Shared>(&self, offset: u64) -> Result<&T> {
        if !offset.is_multiple_of(align_of::<T>() as u64) {
            return Err(Error::Corrupt("an offset is out of range"));
        }
        let end = offset.saturating_add(size_of::<T>() as u64);
        // SAFETY: mapped for good and aligned, and any bytes are a valid `Shared` value.
        Ok(unsafe { &*(self.mapping.map_for_good(offset..end)? as *const T) })
    }

    #[inline]
    pub(crate) fn offset_of<T>(&self, field: &T) -> u64 {
        (std::ptr::from_ref(field) as usize - self.mapping.address()) as u64
    }
}
