//! A frozen container as it travels: by its segments.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorhop::raw::{self, Memory, TypeTag};

use crate::arrays::array::{Array, View};
use crate::arrays::type_tags::GENERIC;
use crate::runtime::call::Call;

/// The base of both containers.
#[pyclass(frozen, subclass, weakref, module = "tensorhop._native")]
pub struct Segments(pub raw::Frozen);

/// That of an `Array` or a `View`.
fn memory_of(segment: &Bound<'_, PyAny>) -> PyResult<Arc<Memory>> {
    let range = match segment.cast::<Array>() {
        Ok(array) => array.get().0.view().range(),
        Err(_) => segment.cast::<View>()?.get().view.range(),
    };
    let memory = Memory::containing(range.clone()).filter(|it| it.address() == range.start);
    memory.ok_or_else(|| PyValueError::new_err("a frozen container was copied on its way"))
}

impl Segments {
    pub fn open(py: Python<'_>, segments: &[Bound<'_, PyAny>]) -> PyResult<Self> {
        let memories = segments.iter().map(memory_of).collect::<PyResult<_>>()?;
        Call::new(py).check(raw::Frozen::new(memories)).map(Self)
    }

    /// They are of no framework, which goes by reference under every policy.
    pub fn views(&self) -> impl ExactSizeIterator<Item = raw::View> {
        self.0.segments().iter().map(|segment| {
            let view = segment.view();
            raw::View { type_tag: TypeTag { framework: GENERIC, ..view.type_tag }, ..view }
        })
    }
}

#[pymethods]
impl Segments {
    fn _segments(this: &Bound<'_, Self>) -> Vec<View> {
        this.get()
            .views()
            .map(|view| View { view, owner: this.clone().into_any().unbind() })
            .collect()
    }

    /// Whether the container whose first segment this is has keys.
    #[staticmethod]
    fn _is_map(root: &Bound<'_, PyAny>) -> PyResult<bool> {
        Call::new(root.py()).check(raw::Frozen::is_root_of_map(&*memory_of(root)?))
    }

    /// The bytes that it takes.
    fn _size(&self) -> u64 {
        self.views().map(|view| view.layout.span()).sum()
    }
}
