//! A held block whose whole state is its view.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr::NonNull;

use crate::error::Result;
use crate::heap::Hold;
use crate::heap::kind::Kind;
use crate::shm::fields::Shared;

/// It finds the view once, since looking a block up costs about as much as taking a lock.
pub(super) struct Bare<T> {
    hold: Hold,
    view: NonNull<T>,
}

// SAFETY: `view` stands for a `&T`, and a `Shared` type is `Sync`.
unsafe impl<T: Shared> Send for Bare<T> {}
// SAFETY: the same.
unsafe impl<T: Shared> Sync for Bare<T> {}

impl<T: Shared> Bare<T> {
    pub(super) fn new(hold: Hold, kind: Kind) -> Result<Self> {
        hold.check_kind(kind)?;
        Ok(Self { view: hold.block().view::<T>().into(), hold })
    }

    #[inline]
    pub(super) fn hold(&self) -> &Hold {
        &self.hold
    }
}

impl<T> Deref for Bare<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the hold keeps the heap mapped, and a mapping never moves.
        unsafe { self.view.as_ref() }
    }
}
