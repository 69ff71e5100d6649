//! How the tensors of a message travel.

use pyo3::prelude::*;

/// The functions and classes that are sent themselves, since pickle's name for them would not do.
#[pyclass(frozen, from_py_object, get_all, module = "tensorhop._native")]
#[derive(Clone, Copy)]
pub struct ByValue {
    /// Lambdas, closures and local classes.
    pub unnamed: bool,
    /// What a notebook or a prompt has defined, for a receiver that cannot import it.
    pub interactive: bool,
    /// Leaves out what captures something mutable, whose changes the sender would not see.
    pub only_pure: bool,
}

#[pymethods]
impl ByValue {
    #[new]
    #[pyo3(signature = (*, unnamed = false, interactive = false, only_pure = false))]
    const fn new(unnamed: bool, interactive: bool, only_pure: bool) -> Self {
        Self { unnamed, interactive, only_pure }
    }

    fn __bool__(&self) -> bool {
        self.unnamed || self.interactive
    }
}

/// The rules of one kind of transport. Each is one of the constants, but for the last two fields.
#[pyclass(frozen, from_py_object, get_all, module = "tensorhop._native")]
#[derive(Clone, Copy)]
pub struct SendPolicy {
    /// A torch tensor is moved to shared memory first, as `torch.multiprocessing` does.
    pub shares_torch_tensors: bool,
    /// The receivers of a tensor that is moved pin its new memory.
    pub pins_moved_tensors: bool,
    /// Only what the program asked to share goes by reference, and not a mere alias of it, such as
    /// `tensor.numpy()`. Any other array arrives as the private, writable copy that pickle gives.
    pub shares_only_on_request: bool,
    /// PyTorch's reducers would have had the message, so whatever they accept must pass.
    pub replaces_torch_reducers: bool,
    /// The channel copies even what lies in shared memory.
    pub copies_shared_tensors: bool,
    pub by_value: ByValue,
    /// Pickling raises rather than run code of the program's own.
    pub runs_no_own_code: bool,
}

#[pymethods]
impl SendPolicy {
    /// tensorhop's own API: what lies in shared memory goes by reference, and the rest is copied.
    #[classattr]
    pub const DEFAULT: Self = Self {
        shares_torch_tensors: false,
        pins_moved_tensors: false,
        shares_only_on_request: false,
        replaces_torch_reducers: false,
        copies_shared_tensors: false,
        by_value: ByValue::new(false, false, false),
        runs_no_own_code: false,
    };

    /// The same API's channels with many readers.
    #[classattr]
    pub const SNAPSHOT: Self = Self { copies_shared_tensors: true, ..Self::DEFAULT };

    /// The standard library's pipes and queues, in a program that has not imported the drop-in.
    #[classattr]
    pub const STANDARD_LIBRARY: Self = Self { replaces_torch_reducers: true, ..Self::DEFAULT };

    /// `tensorhop.multiprocessing`, which gives the results of `torch.multiprocessing`.
    #[classattr]
    pub const DROP_IN: Self =
        Self { shares_torch_tensors: true, shares_only_on_request: true, ..Self::STANDARD_LIBRARY };

    /// A queue of the drop-in whose context pins memory.
    #[classattr]
    pub const DROP_IN_PINNED: Self = Self { pins_moved_tensors: true, ..Self::DROP_IN };
}
