//! A pickler's `reducer_override` that lets ordinary objects pass without running any Python.
//!
//! pickle calls it for every instance, class and function of a message. In Python that would double
//! the cost of a small one.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use pyo3::{PyTraverseError, PyVisit};

use super::frameworks::{self, Handler};
use super::objects;
use crate::runtime::cached::intern;

/// Which objects must reach a pickler's `reduce`. Each level includes those before it.
#[pyclass(frozen, from_py_object, module = "tensorhop._native")]
#[derive(Clone, Copy, PartialEq)]
pub struct InspectLevel(u8);

#[pymethods]
impl InspectLevel {
    /// And the types that `multiprocessing` has a reducer for.
    #[classattr]
    const TENSORS: Self = Self(0);
    /// Functions and classes.
    #[classattr]
    const CODE: Self = Self(1);
    #[classattr]
    const EVERYTHING: Self = Self(2);
}

const REMEMBERED_TYPES: usize = 16;

#[pyclass(frozen, module = "tensorhop._native")]
pub struct ReducerFilter {
    /// Gives `None` for a type that is ordinary: it has no adapter, and pickling it runs none of the
    /// program's code.
    for_type: Py<PyAny>,
    /// The tables of reducers by type: that of `multiprocessing`, and that of `copyreg`.
    reducers: [Py<PyDict>; 2],
    /// The types of functions, which pickle finds by their names.
    functions: Vec<Py<PyType>>,
    method_type: Py<PyAny>,
    /// The last types that were ordinary, and whether their instances have a `__dict__`.
    ordinary: Mutex<VecDeque<(Py<PyType>, bool)>>,
}

impl ReducerFilter {
    /// Whether instances of a type have a `__dict__`. `None` if it is not ordinary.
    fn as_ordinary(&self, class: &Bound<'_, PyType>) -> PyResult<Option<bool>> {
        // It is locked only with the GIL held, and never around Python code.
        let ordinary = || self.ordinary.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, has_dict)) = ordinary().iter().find(|(known, _)| known.is(class)) {
            return Ok(Some(*has_dict));
        }
        if !self.for_type.bind(class.py()).call1((class,))?.is_none() {
            return Ok(None);
        }
        let has_dict = class.getattr(intern!(class.py(), "__dictoffset__"))?.is_truthy()?;
        ordinary().push_front((class.clone().unbind(), has_dict));
        let is_full = ordinary().len() > REMEMBERED_TYPES;
        let _oldest = is_full.then(|| ordinary().pop_back());
        Ok(Some(has_dict))
    }

    /// The reduction of an ordinary, private NumPy array. `None` for anything else.
    fn reduce_array<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(Handler::Buffers(buffers)) = frameworks::reader(object)? else { return Ok(None) };
        let Some(view) = buffers.get().describe(object)? else { return Ok(None) };
        let is_ours = view.shared_memory().is_none()
            && !self.reducers[1].bind(object.py()).contains(object.get_type())?;
        if is_ours { buffers.get().reduce(object, &view) } else { Ok(None) }
    }
}

/// Some libraries give their arrays that attribute one by one. No `__getattr__` runs here.
fn has_own_interface(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = object.py();
    match objects::attributes(object) {
        Err(error) if error.is_instance_of::<PyAttributeError>(py) => Ok(false),
        other => other?.contains(intern!(py, "__cuda_array_interface__")),
    }
}

#[pymethods]
impl ReducerFilter {
    #[new]
    fn new(
        for_type: Bound<'_, PyAny>,
        reducers: [Py<PyDict>; 2],
        functions: Vec<Py<PyType>>,
    ) -> PyResult<Self> {
        let method_type = for_type.py().import("types")?.getattr("MethodType")?.unbind();
        Ok(Self {
            for_type: for_type.unbind(),
            reducers,
            functions,
            method_type,
            ordinary: Mutex::default(),
        })
    }

    /// Without this the filter could never be collected, nor the program's classes that it refers
    /// to, nor their globals. So the files in those would not be flushed at exit.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.for_type)?;
        self.reducers.iter().try_for_each(|table| visit.call(table))?;
        let ordinary = self.ordinary.try_lock();
        ordinary.iter().flat_map(|it| it.iter()).try_for_each(|(class, _)| visit.call(class))
    }

    fn __get__<'py>(
        this: Bound<'py, Self>,
        pickler: Option<Bound<'py, PyAny>>,
        _class: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match pickler {
            Some(pickler) => this.get().method_type.bind(this.py()).call1((&this, pickler)),
            None => Ok(this.into_any()),
        }
    }

    #[pyo3(signature = (pickler, object, /))]
    fn __call__<'py>(
        &self,
        pickler: &Bound<'py, PyAny>,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        crate::runtime::daemons::guard_thread();
        let (py, class) = (object.py(), object.get_type());
        let level: InspectLevel = pickler.getattr(intern!(py, "inspect_level"))?.extract()?;
        let inlines_arrays = || {
            let output = pickler.getattr(intern!(py, "output"))?;
            output.getattr(intern!(py, "inlines_arrays"))?.is_truthy()
        };
        let needs_python = if level == InspectLevel::EVERYTHING
            || self.reducers[0].bind(py).contains(&class)?
        {
            true
        } else if object.is_instance_of::<PyType>() || self.functions.iter().any(|it| it.is(&class))
        {
            level == InspectLevel::CODE
        } else if let Some(has_dict) = self.as_ordinary(&class)? {
            has_dict && has_own_interface(object)? || self.reducers[1].bind(py).contains(&class)?
        } else if frameworks::is_known(object)
            && inlines_arrays()?
            && let Some(reduced) = self.reduce_array(object)?
        {
            return Ok(reduced);
        } else {
            true
        };
        match needs_python {
            true => pickler.call_method1(intern!(py, "reduce"), (object,)),
            false => Ok(py.NotImplemented().into_bound(py)),
        }
    }
}
