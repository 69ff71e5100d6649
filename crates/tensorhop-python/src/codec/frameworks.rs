//! Which adapter reads a type, and which one builds a received tensor.

use std::sync::Mutex;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyType;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use tensorhop::Tensor;
use tensorhop::raw::{TypeTag, lock};

use crate::arrays::array::{self, Array, Described};
use crate::arrays::ndarray::Buffers;
use crate::arrays::type_tags::{GENERIC, UNSTATED, note_built};
use crate::runtime::cached::{Cached, intern};
use crate::runtime::call::{Call, hooks};
use crate::torch::exchange::Exchange;

/// A fast path written here, or an adapter's function.
pub enum Handler {
    Exchange(Py<Exchange>),
    Buffers(Py<Buffers>),
    Function(Py<PyAny>),
}

impl Handler {
    fn new(object: Bound<'_, PyAny>) -> Self {
        if let Ok(exchange) = object.cast::<Exchange>() {
            Self::Exchange(exchange.clone().unbind())
        } else if let Ok(buffers) = object.cast::<Buffers>() {
            Self::Buffers(buffers.clone().unbind())
        } else {
            Self::Function(object.unbind())
        }
    }

    /// `None` for an object that is more than its elements, which pickle must take apart first.
    #[inline]
    pub fn describe<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<Option<Described<'py>>> {
        match self {
            Self::Exchange(exchange) => exchange.get().describe(object),
            Self::Buffers(buffers) => {
                Ok(buffers.get().describe(object)?.map(|view| (view, object.clone())))
            }
            Self::Function(function) => {
                let described = function.bind(object.py()).call1((object,))?;
                let view = described.cast::<array::View>().ok().map(|view| view.get().view.clone());
                Ok(view.map(|view| (view, described)))
            }
        }
    }
}

/// By the type's address. Only types with a handler are listed, and those are kept alive. It is locked
/// only with the GIL held, and never around Python code.
static READERS: Mutex<FxHashMap<usize, &'static Handler>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// The handler that reads objects of exactly this type.
#[inline]
pub fn reader(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static Handler>> {
    let key = object.get_type_ptr() as usize;
    if let Some(known) = lock(&READERS).get(&key) {
        return Ok(Some(known));
    }
    let class: Bound<'_, PyType> = object.get_type();
    let found = hooks(object.py())?.call_method1(intern!(object.py(), "reader"), (&class,))?;
    if found.is_none() {
        return Ok(None);
    }
    std::mem::forget(class);
    let handler = &*Box::leak(Box::new(Handler::new(found)));
    lock(&READERS).insert(key, handler);
    Ok(Some(handler))
}

/// Whether [`reader`] has found a handler for this type before. Unlike that, it runs no Python.
pub fn is_known(object: &Bound<'_, PyAny>) -> bool {
    lock(&READERS).contains_key(&(object.get_type_ptr() as usize))
}

/// Whether an object is a tensor that a message takes as it is.
#[pyfunction]
pub fn is_plain(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(reader(object)?.map(|reader| reader.describe(object)).transpose()?.flatten().is_some())
}

#[inline]
fn builder(py: Python<'_>, framework: u8) -> PyResult<&'static Handler> {
    static BUILDERS: [Cached<Handler>; 256] = [const { Cached::new() }; 256];
    let find = || Ok(Handler::new(hooks(py)?.call_method1("builder", (framework,))?));
    BUILDERS[usize::from(framework)].get_or_make(py, find)
}

/// Turns the tensors of a message into objects of the frameworks that sent them.
#[inline]
pub fn build_all<'py>(
    call: &Call<'py>,
    tensors: SmallVec<[Tensor; 1]>,
) -> PyResult<SmallVec<[Bound<'py, PyAny>; 2]>> {
    let mut built = SmallVec::with_capacity(tensors.len());
    for tensor in tensors {
        let framework = tensor.parts().2.framework;
        built.push(build(call, tensor, framework)?);
    }
    Ok(built)
}

/// Turns a tensor into an object of the framework with this number.
#[inline]
pub fn build<'py>(call: &Call<'py>, tensor: Tensor, framework: u8) -> PyResult<Bound<'py, PyAny>> {
    let py = call.py;
    if tensor.parts().2.flags & TypeTag::FROZEN != 0 {
        return Array(tensor).into_bound_py_any(py);
    }
    match builder(py, framework)? {
        Handler::Exchange(exchange) => exchange.get().build(call, tensor),
        Handler::Buffers(buffers) => buffers.get().build(py, tensor),
        Handler::Function(function) => {
            // The adapters move storages by way of generic arrays, which the program never sees.
            if framework != GENERIC && framework != UNSTATED {
                note_built(tensor.parts().0, framework);
            }
            function.bind(py).call1((Array(tensor),))
        }
    }
}
