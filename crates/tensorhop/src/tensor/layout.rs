//! Shapes and strides, checked once so that no later arithmetic on them can overflow.
#![allow(missing_docs)]

use std::cmp::Ordering;
use std::ops::Range;

use smallvec::SmallVec;

use crate::error::{Error, Result};

/// The most dimensions that a tensor may have; NumPy's own limit.
pub(crate) const MAX_DIMENSIONS: usize = 64;
/// No size or distance in bytes reaches this, which leaves room to add a few of them.
const TOO_LARGE: i64 = 1 << 60;

/// One number for each dimension.
pub type Dims = SmallVec<[i64; 4]>;

/// Where a tensor's elements lie, relative to its first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    shape: Dims,
    strides: Dims,
    item: i64,
    extent: Range<i64>,
}

/// `dimensions` gives each size and stride, the innermost first.
fn has_no_gaps<'a>(mut dimensions: impl Iterator<Item = (&'a i64, &'a i64)>) -> bool {
    let mut step = 1;
    dimensions.all(|(&size, &stride)| {
        let fits = size == 1 || stride == step;
        step *= size;
        fits
    })
}

impl Layout {
    /// `strides` count elements, of `item` bytes each.
    pub fn new(shape: &[i64], strides: &[i64], item: usize) -> Result<Self> {
        if shape.len() > MAX_DIMENSIONS {
            return Err(Error::Invalid(format!(
                "a tensor has {} dimensions, and the limit is {MAX_DIMENSIONS}: reshape it",
                shape.len()
            )));
        }
        let item = item as i64;
        let measure = || {
            (shape.len() == strides.len() && shape.iter().all(|&size| size >= 0)).then_some(())?;
            if shape.contains(&0) {
                return Some(0..0);
            }
            let (mut extent, mut count) = (0..item, item);
            for (&size, &stride) in shape.iter().zip(strides).filter(|(size, _)| **size > 1) {
                count = count.checked_mul(size)?;
                let reach = (size - 1).checked_mul(stride)?.checked_mul(item)?;
                let side = if reach < 0 { &mut extent.start } else { &mut extent.end };
                *side = side.checked_add(reach)?;
            }
            (extent.end.checked_sub(extent.start)? < TOO_LARGE).then_some(extent)
        };
        let extent = measure().ok_or_else(|| {
            Error::Invalid(format!(
                "no tensor can have shape {shape:?} with strides {strides:?}: sizes must not be \
                 negative, and it must span less than 2^60 bytes"
            ))
        })?;
        Ok(Self {
            shape: Dims::from_slice(shape),
            strides: Dims::from_slice(strides),
            item,
            extent,
        })
    }

    /// Row-major, with no gaps.
    pub fn contiguous(shape: &[i64], item: usize) -> Result<Self> {
        let (mut strides, mut step) = (Dims::from_slice(shape), 1i64);
        for stride in strides.iter_mut().rev() {
            (*stride, step) = (step, step.saturating_mul((*stride).max(1)));
        }
        Self::new(shape, &strides, item)
    }

    pub fn shape(&self) -> &[i64] {
        &self.shape
    }

    /// The step of each dimension, in elements.
    pub fn strides(&self) -> &[i64] {
        &self.strides
    }

    /// The bytes that it reaches, relative to the first element.
    pub fn extent(&self) -> Range<i64> {
        self.extent.clone()
    }

    /// The length of the extent.
    pub fn span(&self) -> u64 {
        (self.extent.end - self.extent.start) as u64
    }

    pub fn is_empty(&self) -> bool {
        self.extent.is_empty()
    }

    pub(crate) fn item(&self) -> usize {
        self.item as usize
    }

    /// The bytes in all elements, repeated ones included.
    pub fn bytes(&self) -> u64 {
        if self.is_empty() { 0 } else { (self.shape.iter().product::<i64>() * self.item) as u64 }
    }

    /// The size and stride of each dimension that moves through memory.
    fn moving(&self) -> impl Iterator<Item = (usize, i64, i64)> {
        let all = self.shape.iter().zip(&self.strides).enumerate();
        all.map(|(axis, (&size, &stride))| (axis, size, stride)).filter(|d| d.1 > 1 && d.2 != 0)
    }

    /// How the extent compares with the distinct positions in it: greater if there are gaps, and
    /// less if elements overlap, as a sliding window's do.
    pub(crate) fn spread(&self) -> Ordering {
        (self.span() as i64)
            .cmp(&(self.moving().map(|(_, size, _)| size).product::<i64>() * self.item))
    }

    pub(crate) fn runs_backwards(&self) -> bool {
        self.extent.start < 0
    }

    /// Whether it is row-major, with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.is_empty() || has_no_gaps(self.shape.iter().zip(&self.strides).rev())
    }

    /// Whether it is contiguous in Fortran's order, and not in C's.
    pub fn is_column_major(&self) -> bool {
        !self.is_contiguous() && has_no_gaps(self.shape.iter().zip(&self.strides))
    }

    /// The same shape as pickle gives it to a NumPy array: in Fortran's order if it is so now, and
    /// otherwise in C's.
    pub fn as_pickled(&self) -> Result<Self> {
        if !self.is_column_major() {
            return Self::contiguous(&self.shape, self.item());
        }
        let reversed = |dims: &Dims| Dims::from_iter(dims.iter().copied().rev());
        let transposed = Self::contiguous(&reversed(&self.shape), self.item())?;
        Self::new(&self.shape, &reversed(&transposed.strides), self.item())
    }

    /// The same shape with no gaps. Dimensions keep their order in memory and zero strides stay;
    /// negative ones stay negative only if `keep_direction`.
    pub(crate) fn compacted(&self, keep_direction: bool) -> Self {
        let mut order: SmallVec<[_; 4]> = self.moving().collect();
        order.sort_by_key(|&(axis, _, stride)| (stride.unsigned_abs(), usize::MAX - axis));
        let (mut strides, mut step) = (Dims::from_elem(0, self.shape.len()), 1);
        for (axis, size, stride) in order {
            strides[axis] = if keep_direction { step * stride.signum() } else { step };
            step *= size;
        }
        // A dimension of size 1 gets the stride that a contiguous tensor would give it.
        let mut inner = 1;
        for (&size, stride) in self.shape.iter().zip(&mut strides).rev() {
            if size == 1 {
                *stride = inner;
            }
            inner = (size * stride.abs()).max(1);
        }
        Self::new(&self.shape, &strides, self.item()).expect("its elements were counted before")
    }
}
