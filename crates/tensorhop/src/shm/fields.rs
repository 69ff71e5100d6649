//! What structures in shared memory are made of. Every field is an atomic, because other processes
//! write it.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// A structure that may be laid over shared memory.
///
/// # Safety
/// It must be `repr(C)` and made of atomics alone, so that any bytes are a valid value.
pub(crate) unsafe trait Shared: Sync {}

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct U32(pub(crate) AtomicU32);

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct U64(pub(crate) AtomicU64);

macro_rules! field {
    ($name:ident, $int:ty) => {
        impl $name {
            #[inline]
            pub(crate) fn get(&self) -> $int {
                self.0.load(Relaxed)
            }

            /// A store that no transaction will undo.
            #[inline]
            pub(crate) fn init(&self, value: $int) {
                self.0.store(value, Relaxed);
            }
        }

        // SAFETY: a single atomic.
        unsafe impl Shared for $name {}
    };
}
field!(U32, u32);
field!(U64, u64);

impl U64 {
    /// Writes bytes across words, padded with zeros.
    pub(crate) fn store_bytes(words: &[Self], bytes: &[u8]) {
        for (word, bytes) in words.iter().zip(bytes.chunks(8)) {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            word.init(u64::from_ne_bytes(padded));
        }
    }

    /// Writes as much of a text as fits, and clears the rest.
    pub(crate) fn store_text(words: &[Self], text: &str) {
        Self::store_bytes(words, text.as_bytes());
        words.iter().skip(text.len().div_ceil(8)).for_each(|word| word.init(0));
    }

    pub(crate) fn load_text(words: &[Self]) -> String {
        let bytes = words.iter().flat_map(|word| word.get().to_ne_bytes());
        String::from_utf8_lossy(&Vec::from_iter(bytes.take_while(|&byte| byte != 0))).into_owned()
    }

    pub(crate) fn load_bytes<const N: usize>(words: &[Self]) -> [u8; N] {
        std::array::from_fn(|at| words[at / 8].get().to_ne_bytes()[at % 8])
    }
}
