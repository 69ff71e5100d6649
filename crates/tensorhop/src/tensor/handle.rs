//! The tensor type of the Rust API.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::dtype::{DType, Element};
use super::layout::Layout;
use super::memory::{Device, Memory};
use super::view::{TypeTag, View};
use super::{access, copy};
use crate::cuda::stream::Stream;
use crate::error::{Error, Result};

/// A tensor on the CPU or a CUDA device, whose bytes somebody else may be writing.
///
/// A clone is another handle on the same bytes, and so is a [shared](Self::is_shared) tensor in
/// another process. So this type gives out no references: it [reads](Self::to_vec) and
/// [writes](Self::write) by copying. This process's threads take turns at that. A read during
/// another process's write may return some old and some new bytes, and nothing worse.
/// For slices, make it a [`Private`](crate::Private).
///
/// ```
/// use tensorhop::{DType, Device, Tensor};
///
/// let frame = Tensor::shared(&[2, 2], DType::U8, Device::Cpu)?;
/// frame.clone().write(&[1u8, 2, 3, 4])?;
/// assert_eq!(frame.to_vec::<u8>()?, [1, 2, 3, 4]);
/// # Ok::<(), tensorhop::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) memory: Arc<Memory>,
    /// Of the first element.
    pub(crate) offset: u64,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
    pub(crate) type_tag: TypeTag,
    /// Whether other processes were given the same bytes, though it is not shared.
    pub(crate) is_published: bool,
    stream: Stream,
}

pub(super) fn dims(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| i64::try_from(size).unwrap_or(i64::MAX)).collect()
}

impl Tensor {
    /// Checks that the layout stays inside the memory.
    pub(crate) fn new(
        memory: Arc<Memory>,
        offset: u64,
        dtype: DType,
        layout: Layout,
        type_tag: TypeTag,
    ) -> Result<Self> {
        let extent = layout.extent();
        let fits = offset.checked_add_signed(extent.start).is_some()
            && offset.checked_add_signed(extent.end).is_some_and(|end| end <= memory.size());
        if !fits {
            return Err(Error::Corrupt("a tensor reaches outside its block"));
        }
        Ok(Self {
            memory,
            offset,
            dtype,
            layout,
            type_tag,
            is_published: false,
            stream: Stream::default(),
        })
    }

    /// The same, with the type and the layout of `view`.
    pub(super) fn like(view: &View, memory: Arc<Memory>, offset: u64) -> Result<Self> {
        Self::new(memory, offset, view.dtype, view.layout.clone(), view.type_tag)
    }

    /// A CPU tensor with a copy of `values`, in row-major order. It is not shared.
    pub fn from_slice<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        let layout = Layout::contiguous(&dims(shape), size_of::<T>())?;
        check_count(&layout, values)?;
        let memory = Arc::new(Memory::zeroed(layout.span())?);
        let tensor = Self::new(memory, 0, T::DTYPE, layout, TypeTag::default())?;
        tensor.write(values).map(|()| tensor)
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[i64] {
        self.layout.shape()
    }

    /// The step of each dimension, in elements.
    pub fn strides(&self) -> &[i64] {
        self.layout.strides()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements lie.
    pub fn device(&self) -> Device {
        self.memory.device()
    }

    /// Whether it travels by reference, so that every process that has it sees the others' writes.
    pub fn is_shared(&self) -> bool {
        self.memory.is_shared()
    }

    /// The first element: a host pointer, or a device pointer of the device's primary context.
    /// It is valid while any handle on the tensor lives.
    pub fn as_ptr(&self) -> *mut u8 {
        (self.memory.address() + self.offset as usize) as *mut u8
    }

    /// Names the CUDA stream whose queued work a receiver must see. Without this, it is the
    /// default stream.
    ///
    /// # Safety
    /// `stream` must be a `CUstream` of the device's primary context, whenever this is used.
    pub unsafe fn on_stream(self, stream: *mut std::ffi::c_void) -> Self {
        Self { stream: Stream::of_primary(stream as usize), ..self }
    }

    /// A copy of the elements, in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_type::<T>()?;
        let mut values = T::new_vec_zeroed(self.layout.bytes() as usize / size_of::<T>())
            .map_err(|_| Error::OutOfMemory(format!("no memory for a copy of {self:?}")))?;
        self.read_into(values.as_mut_bytes()).map(|()| values)
    }

    /// A copy of the elements' bytes, in row-major order, for types that Rust lacks.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes =
            <u8 as zerocopy::FromZeros>::new_vec_zeroed(self.layout.bytes() as usize)
                .map_err(|_| Error::OutOfMemory(format!("no memory for a copy of {self:?}")))?;
        self.read_into(&mut bytes).map(|()| bytes)
    }

    /// Overwrites the elements, in row-major order. On a CUDA device it must be contiguous.
    pub fn write<T: Element>(&self, values: &[T]) -> Result<()> {
        self.check_type::<T>()?;
        self.write_bytes(values.as_bytes())
    }

    /// The same from bytes, for types that Rust lacks.
    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        check_count(&self.layout, bytes)?;
        if self.is_published {
            return Err(Error::Invalid("a published value is read-only: write to a copy".into()));
        }
        if self.is_read_only() && self.is_shared() {
            return Err(Error::Invalid(
                "this tensor's owner shared it read-only: write to a copy".into(),
            ));
        }
        if bytes.is_empty() {
            return Ok(());
        }
        let (first, rows) =
            (self.as_ptr() as usize, Layout::contiguous(self.shape(), self.dtype.size())?);
        match self.device() {
            Device::Cpu => {
                let _alone = access::write(&self.memory);
                // SAFETY: both layouts were checked against their memory. No reference to ours
                // exists, and the lock keeps other threads' copies away.
                unsafe { copy::on_host((first, &self.layout), (bytes.as_ptr() as usize, &rows)) }
            }
            Device::Cuda(index) if self.layout.is_contiguous() => {
                let stream = self.stream.open(index)?;
                stream.synchronise()?;
                // SAFETY: the tensor is contiguous and this large.
                unsafe { stream.upload(first, bytes)? }
            }
            Device::Cuda(_) => {
                return Err(Error::Invalid(format!(
                    "{self:?} is not contiguous: write to it with a kernel"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (mut first, mut staged) = (self.as_ptr() as usize, Vec::new());
        if let Device::Cuda(index) = self.device() {
            let (stream, start) = (self.stream.open(index)?, self.view().range().start);
            staged.resize(self.layout.span() as usize, 0);
            stream.synchronise()?;
            // SAFETY: the extent was checked against the memory.
            unsafe { stream.download(&mut staged, start)? };
            first = staged.as_ptr() as usize + (first - start);
        }
        let rows = Layout::contiguous(self.shape(), self.dtype.size())?;
        let _no_writer = access::read([&*self.memory]);
        // SAFETY: the source was checked against its memory, and the callers size the target.
        unsafe { copy::on_host((bytes.as_mut_ptr() as usize, &rows), (first, &self.layout)) };
        Ok(())
    }

    pub(super) fn check_type<T: Element>(&self) -> Result<()> {
        if self.dtype == T::DTYPE {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{self:?} does not hold {}: check dtype() first",
            std::any::type_name::<T>()
        )))
    }

    #[doc(hidden)]
    pub fn view(&self) -> View {
        let (address, layout) = (self.as_ptr() as usize, self.layout.clone());
        let view = View::new(address, self.dtype, layout, self.device(), self.type_tag);
        View { stream: self.stream, ..view }
    }

    #[doc(hidden)]
    pub fn is_read_only(&self) -> bool {
        self.is_published || self.type_tag.flags & TypeTag::READ_ONLY != 0
    }

    #[doc(hidden)]
    pub fn parts(&self) -> (&Arc<Memory>, &Layout, TypeTag, bool) {
        (&self.memory, &self.layout, self.type_tag, self.is_published)
    }
}

fn check_count<T>(layout: &Layout, values: &[T]) -> Result<()> {
    let (given, needed) = (size_of_val(values) as u64, layout.bytes());
    if given == needed {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "shape {:?} takes {needed} bytes, but {given} were given",
        layout.shape()
    )))
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Tensor");
        fields
            .field("shape", &self.shape())
            .field("dtype", &self.dtype)
            .field("device", &self.device())
            .finish()
    }
}
