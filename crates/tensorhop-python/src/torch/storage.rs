//! The few fields of PyTorch's C++ objects that the fast paths touch.
//!
//! No other code writes them. `tensorhop._torch.private` gives their offsets only after trying each on
//! live objects. Every PyTorch that is served has those for [`Resizing`]. The others are used only on
//! the versions that the tests run on, and elsewhere PyTorch's own, slower calls do the same work.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use tensorhop::raw::Memory;

/// The offsets, in bytes, of what lets a storage grow.
#[derive(FromPyObject, Clone, Copy)]
pub struct Resizing {
    /// Of the `StorageImpl` pointer in a Python storage.
    storage_object: usize,
    /// In a `StorageImpl`.
    resizable: usize,
    allocator: usize,
}

/// In bytes.
#[derive(FromPyObject, Clone, Copy)]
pub struct Offsets {
    resizing: Resizing,
    /// Of the `TensorImpl` pointer in a Python tensor, and of the `StorageImpl` pointer in that.
    tensor: usize,
    storage: usize,
    /// Of the count of references, in either.
    references: usize,
    /// In a `StorageImpl`.
    data: usize,
    size: usize,
}

/// A storage's fields for resizing. This must not be kept across anything that lets Python run.
#[derive(Clone, Copy)]
pub struct Growth {
    resizable: *mut bool,
    allocator: *mut usize,
}

impl Resizing {
    fn at(self, storage: usize) -> Growth {
        Growth {
            resizable: (storage + self.resizable) as _,
            allocator: (storage + self.allocator) as _,
        }
    }

    /// # Safety
    /// `storage` must be a `torch.UntypedStorage`, of the PyTorch that this was measured on.
    pub unsafe fn of(self, storage: &Bound<'_, PyAny>) -> Growth {
        self.at(Storage::read(storage.as_ptr() as usize, self.storage_object))
    }
}

impl Growth {
    /// The address of the allocator that `resize_` would use, or 0.
    pub fn allocator(self) -> usize {
        Storage::read(self.allocator as usize, 0)
    }

    /// Lets `resize_` and `out=` move the storage to `allocator`'s memory. When they fail on a fixed
    /// storage, PyTorch leaves the tensor with its new shape, reaching into its neighbours.
    pub fn allow(self, allocator: usize) {
        // SAFETY: these fields have these types.
        unsafe {
            *self.allocator = allocator;
            *self.resizable = true;
        }
    }
}

/// The first three words of a `c10::DataPtr`: memory, and how to free it.
#[repr(C)]
pub struct Data {
    address: usize,
    deleter: Option<unsafe extern "C" fn(*mut c_void)>,
    context: usize,
}

impl Drop for Data {
    fn drop(&mut self) {
        if let Some(deleter) = self.deleter {
            // SAFETY: this owns the memory, and PyTorch's allocators free on any thread.
            unsafe { deleter(self.context as *mut c_void) };
        }
    }
}

/// The deleter of a storage on shared memory.
///
/// # Safety
/// `context` must come from `replace_data`, and must not be used again.
unsafe extern "C" fn release(context: *mut c_void) {
    // SAFETY: `replace_data` made the context from an `Arc`, and PyTorch calls a deleter once.
    let memory = unsafe { Arc::from_raw(context.cast::<Memory>()) };
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(memory)));
}

/// A storage's fields. This must not be kept across anything that lets Python run.
#[derive(Clone, Copy)]
pub struct Storage {
    at: Offsets,
    storage: usize,
}

impl Storage {
    /// # Safety
    /// `storage` must be a `torch.UntypedStorage`, of the PyTorch that `at` was measured on.
    pub unsafe fn new(storage: &Bound<'_, PyAny>, at: Offsets) -> Self {
        Self { at, storage: Self::read(storage.as_ptr() as usize, at.resizing.storage_object) }
    }

    /// # Safety
    /// `tensor` must be a `torch.Tensor` that has a storage, of the PyTorch that `at` was measured on.
    pub unsafe fn of(tensor: &Bound<'_, PyAny>, at: Offsets) -> Self {
        let tensor = Self::read(tensor.as_ptr() as usize, at.tensor);
        Self { at, storage: Self::read(tensor, at.storage) }
    }

    /// Whether this is the storage that `tensor` is on now.
    ///
    /// # Safety
    /// `tensor` must be a `torch.Tensor`.
    pub unsafe fn is_under(&self, tensor: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the caller's. The other storage is only compared.
        unsafe { Self::of(tensor, self.at).storage == self.storage }
    }

    fn read<T: Copy>(object: usize, offset: usize) -> T {
        // SAFETY: each caller names a field of that type, in an object that Python keeps alive.
        unsafe { ((object + offset) as *const T).read_volatile() }
    }

    fn data_field(&self) -> *mut Data {
        (self.storage + self.at.data) as *mut Data
    }

    pub fn growth(&self) -> Growth {
        self.at.resizing.at(self.storage)
    }

    /// The address and size of its memory, if that comes straight from `allocator` and has never
    /// been given to NumPy. Copy-on-write and foreign memory have a context of their own.
    pub fn plain_memory(&self, allocator: usize) -> Option<(usize, i64)> {
        let [address, _, context] = Self::read::<[usize; 3]>(self.storage, self.at.data);
        let is_plain = address == context
            && Self::read::<u8>(self.storage, self.at.resizing.resizable) != 0
            && self.growth().allocator() == allocator;
        Some((address, Self::read(self.storage, self.at.size)))
            .filter(|&(_, size)| is_plain && size > 0)
    }

    pub fn range(&self) -> Range<usize> {
        let [address, size] =
            [self.at.data, self.at.size].map(|at| Self::read::<usize>(self.storage, at));
        address..address.saturating_add(size)
    }

    /// Whether nothing but this one Python tensor reaches the memory: no view, and no export.
    ///
    /// # Safety
    /// `tensor` must be a `torch.Tensor`.
    pub unsafe fn is_used_only_by(&self, tensor: &Bound<'_, PyAny>) -> bool {
        // The low half counts, and one of those references is the Python object's.
        let from_cpp = |object| Self::read::<u32>(object, self.at.references).wrapping_sub(1);
        // SAFETY: the caller's.
        let is_user = unsafe { self.is_under(tensor) };
        is_user
            && from_cpp(Self::read(tensor.as_ptr() as usize, self.at.tensor)) == 0
            && from_cpp(self.storage) == 1
    }

    /// Puts the storage on `memory`, which is of its size and device, and returns what it had.
    pub fn replace_data(&self, memory: Arc<Memory>) -> Data {
        let data = Data {
            address: memory.address(),
            deleter: Some(release),
            context: Arc::into_raw(memory) as usize,
        };
        // SAFETY: this field has this type.
        unsafe { self.data_field().replace(data) }
    }
}

/// Exchanges the memory of two storages, with how each may be resized, in one step for Python.
///
/// # Safety
/// Both must be `torch.UntypedStorage`s of one size and device, and `offsets` must have been measured
/// on this PyTorch.
#[pyfunction]
pub unsafe fn swap_memory(first: &Bound<'_, PyAny>, second: &Bound<'_, PyAny>, offsets: Offsets) {
    // SAFETY: the caller's.
    let (first, second) = unsafe { (Storage::new(first, offsets), Storage::new(second, offsets)) };
    // SAFETY: these fields have these types, and the storages are alive.
    unsafe {
        std::ptr::swap(first.data_field(), second.data_field());
        std::ptr::swap(first.growth().resizable, second.growth().resizable);
        std::ptr::swap(first.growth().allocator, second.growth().allocator);
    }
}
