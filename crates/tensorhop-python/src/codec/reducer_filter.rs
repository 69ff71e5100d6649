//! A pickler's `reducer_override` that lets ordinary objects pass without running any Python.
//!
//! pickle calls it for every instance, class and function of a message. In Python that would double
//! the cost of a small one. Where a message has many instances of a plain class, this also gives their
//! reductions, which takes less time than `object.__reduce_ex__` does.

use std::collections::VecDeque;
use std::sync::Mutex;

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};
use smallvec::SmallVec;
use tensorhop::raw::lock;

use super::frameworks::{self, Handler};
use super::objects::{self, Shape};
use crate::runtime::cached::{Cached, intern};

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
    /// The last types that were ordinary, and whether their instances have a `__dict__`.
    ordinary: Mutex<VecDeque<(Py<PyType>, bool)>>,
}

impl ReducerFilter {
    /// Whether instances of a type have a `__dict__`. `None` if it is not ordinary.
    fn as_ordinary(&self, class: &Bound<'_, PyType>) -> PyResult<Option<bool>> {
        // It is locked only with the GIL held, and never around Python code.
        let ordinary = || lock(&self.ordinary);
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

    /// `None` for an ordinary object.
    fn reduce<'py>(
        &self,
        pickler: &Bound<'py, PyAny>,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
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
            return Ok(Some(reduced));
        } else {
            true
        };
        needs_python.then(|| pickler.call_method1(intern!(py, "reduce"), (object,))).transpose()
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
    ) -> Self {
        Self { for_type: for_type.unbind(), reducers, functions, ordinary: Mutex::default() }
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
            Some(pickler) => {
                let (py, filter, pickler) = (this.py(), this.unbind(), pickler.unbind());
                Override { filter, pickler, classes: Mutex::default() }.into_bound_py_any(py)
            }
            None => Ok(this.into_any()),
        }
    }
}

type Counts = SmallVec<[(Py<PyType>, u32); 8]>;

/// The filter for one `dump`, at the end of which the pickler drops it.
#[pyclass(frozen, module = "tensorhop._native")]
struct Override {
    filter: Py<ReducerFilter>,
    pickler: Py<PyAny>,
    /// The first classes whose instances have passed, and how many have, or `IS_PLAIN`.
    classes: Mutex<Counts>,
}

impl Override {
    const IS_PLAIN: u32 = u32::MAX;
    /// Examining a class takes about as long as pickling this many of its instances.
    const EXAMINED_AT: u32 = 8;

    /// Counts an instance that has passed, and says whether it has only attributes.
    fn is_plain(&self, class: &Bound<'_, PyType>) -> PyResult<bool> {
        let mut classes = lock(&self.classes);
        let Some(place) = classes.iter().position(|(known, _)| known.is(class)) else {
            if classes.len() < classes.inline_size() {
                classes.push((class.clone().unbind(), 1));
            }
            return Ok(false);
        };
        let count = classes[place].1;
        classes[place].1 += u32::from(count <= Self::EXAMINED_AT);
        drop(classes);
        if count == Self::EXAMINED_AT && Shape::of(class)? == Some(Shape::Attributes) {
            lock(&self.classes)[place].1 = Self::IS_PLAIN;
        }
        Ok(count == Self::IS_PLAIN)
    }
}

#[pymethods]
impl Override {
    #[pyo3(signature = (object, /))]
    fn __call__<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        static NEW: Cached = Cached::new();
        crate::runtime::daemons::guard_thread();
        let (py, class) = (object.py(), object.get_type());
        if let Some(reduced) = self.filter.get().reduce(self.pickler.bind(py), object)? {
            return Ok(reduced);
        }
        if self.is_plain(&class)?
            && let Ok(attributes) = objects::attributes(object)?.cast_into_exact::<PyDict>()
            && !objects::has_special_name(&attributes)
        {
            let state = (!attributes.is_empty()).then_some(attributes);
            return (NEW.import(py, "copyreg", "__newobj__")?, (class,), state)
                .into_bound_py_any(py);
        }
        Ok(py.NotImplemented().into_bound(py))
    }
}
