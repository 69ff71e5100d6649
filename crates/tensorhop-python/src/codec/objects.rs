//! The objects beyond plain containers that a message can describe without pickle: what pickle finds
//! by name, and instances that have no say in how they are pickled. Each arrives as it does by pickle.

use std::sync::Mutex;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyBytes, PyCFunction, PyDict, PyFloat, PyModule, PyString, PyTuple, PyType,
};
use tensorhop::raw::lock;

use super::usual::class_pickles_as_usual;
use crate::runtime::cached::{Cached, intern};

/// How the instances of a class are taken apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// By their own names: functions and classes.
    Named,
    /// Into their `__dict__`.
    Attributes,
    NamedTuple,
    OrderedDict,
    /// One of NumPy's, into the Python number of the same value.
    Scalar(Number),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Number {
    Bool,
    Int,
    Float,
}

/// A class that defines one of these has a say in how its instances travel.
fn hooks_of_a_class(py: Python<'_>) -> PyResult<&Bound<'_, PyTuple>> {
    static NAMES: Cached<Py<PyTuple>> = Cached::new();
    let names = "__reduce_ex__ __reduce__ __getstate__ __setstate__ __getnewargs_ex__ __getattr__ \
                 __getattribute__ __class__ __dlpack__ __cuda_array_interface__";
    let names = || Vec::from_iter(names.split(' ').map(|name| PyString::intern(py, name)));
    Ok(NAMES.get_or_make(py, || Ok(PyTuple::new(py, names())?.unbind()))?.bind(py))
}

fn has_hooks(namespace: &Bound<'_, PyAny>) -> PyResult<bool> {
    for name in hooks_of_a_class(namespace.py())? {
        if namespace.contains(name)? {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Number {
    /// For one of NumPy's scalar types whose values Python's numbers can hold.
    pub fn of(class: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
        // SAFETY: the class is alive.
        if unsafe { ffi::PyType_GetFlags(class.as_type_ptr()) } & ffi::Py_TPFLAGS_HEAPTYPE != 0 {
            return Ok(None);
        }
        // Asking such a type for its names makes new strings. It is never freed, and never changes.
        static KNOWN: Mutex<Vec<(usize, Option<Number>)>> = Mutex::new(Vec::new());
        let address = class.as_ptr() as usize;
        if let Some(&(_, number)) = lock(&KNOWN).iter().find(|known| known.0 == address) {
            return Ok(number);
        }
        Self::by_name(class).inspect(|&number| lock(&KNOWN).push((address, number)))
    }

    fn by_name(class: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
        let number = match class.name()?.to_str()?.trim_start_matches('u') {
            "bool" | "bool_" => Self::Bool,
            "int8" | "int16" | "int32" | "int64" => Self::Int,
            "float16" | "float32" | "float64" => Self::Float,
            _ => return Ok(None),
        };
        Ok((class.getattr(intern!(class.py(), "__module__"))?.eq("numpy")?).then_some(number))
    }

    /// `None` for a NaN, whose bits a conversion may change.
    pub fn value<'py>(self, scalar: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = scalar.py();
        Ok(match self {
            Self::Bool => Some(PyBool::new(py, scalar.is_truthy()?).to_owned().into_any()),
            Self::Int => Some(scalar.call_method0(intern!(py, "__index__"))?),
            Self::Float => Some(scalar.extract::<f64>()?)
                .filter(|value| !value.is_nan())
                .map(|value| PyFloat::new(py, value).into_any()),
        })
    }
}

impl Shape {
    /// `None` if only pickle knows. A class can be changed, so this holds for one message.
    pub fn of(class: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
        static FUNCTION: Cached = Cached::new();
        static ORDERED_DICT: Cached = Cached::new();
        let py = class.py();
        let shape = if class.is(FUNCTION.import(py, "types", "FunctionType")?)
            || class.is(py.get_type::<PyCFunction>())
            || class.is_subclass_of::<PyType>()?
        {
            Some(Self::Named)
        } else if class.is(ORDERED_DICT.import(py, "collections", "OrderedDict")?) {
            Some(Self::OrderedDict)
        } else if let Some(number) = Number::of(class)? {
            Some(Self::Scalar(number))
        } else if class.is_subclass_of::<PyTuple>()? {
            is_named_tuple(class)?.then_some(Self::NamedTuple)
        } else {
            has_only_attributes(class)?.then_some(Self::Attributes)
        };
        Ok(if shape.is_some() && class_pickles_as_usual(class)? { shape } else { None })
    }
}

fn bases<'py>(class: &Bound<'py, PyType>) -> PyResult<Bound<'py, PyTuple>> {
    Ok(class.getattr(intern!(class.py(), "__mro__"))?.cast_into()?)
}

/// As `namedtuple` makes it, and no subclass of that.
fn is_named_tuple(class: &Bound<'_, PyType>) -> PyResult<bool> {
    let (py, namespace) = (class.py(), class.getattr(intern!(class.py(), "__dict__"))?);
    if bases(class)?.len() != 3 || !namespace.contains(intern!(py, "__getnewargs__"))? {
        return Ok(false);
    }
    let author = class.getattr(intern!(py, "__getnewargs__"))?;
    let author = author.getattr_opt(intern!(py, "__module__"))?;
    Ok(author.map_or(Ok(false), |it| it.eq(intern!(py, "collections")))? && !has_hooks(&namespace)?)
}

/// pickle asks an instance for its `__dict__`, which its class may have made a property.
fn has_own_dict(namespace: &Bound<'_, PyAny>) -> PyResult<bool> {
    static USUAL: Cached = Cached::new();
    let (py, name) = (namespace.py(), intern!(namespace.py(), "__dict__"));
    let usual = USUAL.import(py, "types", "GetSetDescriptorType")?;
    Ok(namespace.contains(name)? && !namespace.get_item(name)?.is_exact_instance(usual))
}

fn has_only_attributes(class: &Bound<'_, PyType>) -> PyResult<bool> {
    const POINTER: isize = size_of::<usize>() as isize;
    let (py, number) = (class.py(), |name| class.getattr(name)?.extract::<isize>());
    let dict = number(intern!(py, "__dictoffset__"))?;
    let weak = number(intern!(py, "__weakrefoffset__"))?;
    // Anything more is a slot, or the state of a base class that is written in C.
    let size = POINTER * (2 + isize::from(dict > 0) + isize::from(weak > 0));
    if dict == 0 || number(intern!(py, "__basicsize__"))? > size {
        return Ok(false);
    }
    for base in bases(class)?.iter().rev().skip(1) {
        let namespace = base.getattr(intern!(py, "__dict__"))?;
        if has_hooks(&namespace)?
            || has_own_dict(&namespace)?
            || namespace.contains(intern!(py, "__new__"))?
            || namespace.contains(intern!(py, "__getnewargs__"))?
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// An instance's `__dict__`. No `__getattr__` runs here.
pub fn attributes<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the object is alive, and the call returns a new reference or sets an error.
    unsafe {
        let found = ffi::PyObject_GenericGetDict(object.as_ptr(), std::ptr::null_mut());
        Bound::from_owned_ptr_or_err(object.py(), found)
    }
}

/// Whether an instance has an attribute that could be a hook of its own.
pub fn has_special_name(attributes: &Bound<'_, PyDict>) -> bool {
    let is_ordinary =
        |name: &Bound<'_, PyString>| name.to_str().is_ok_and(|it| !it.ends_with("__"));
    !attributes.iter().all(|(name, _)| name.cast_exact::<PyString>().is_ok_and(is_ordinary))
}

type Text<'py> = Bound<'py, PyString>;

/// What has this name in a module that has been imported.
fn imported<'py>(module: &Text<'py>, name: &Text<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = module.py();
    // SAFETY: the call returns a new reference, or null. It waits for an import that is under way.
    let found =
        unsafe { Bound::from_owned_ptr_or_opt(py, ffi::PyImport_GetModule(module.as_ptr())) };
    let Some(found) = found else { return PyErr::take(py).map_or(Ok(None), Err) };
    if !name.to_str()?.contains('.') {
        return found.getattr_opt(name);
    }
    let step =
        |owner: Option<Bound<'py, PyAny>>, part| owner.map_or(Ok(None), |it| it.getattr_opt(part));
    name.to_str()?.split('.').try_fold(Some(found), step)
}

/// The module and the name under which pickle would find a function or a class.
pub fn name_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<[Text<'py>; 2]>> {
    let py = object.py();
    if object.is_exact_instance_of::<PyCFunction>()
        && !object.getattr(intern!(py, "__self__"))?.is_instance_of::<PyModule>()
    {
        return Ok(None);
    }
    let text = |name| {
        let found = object.getattr_opt(name)?.and_then(|it| it.cast_into_exact::<PyString>().ok());
        PyResult::Ok(found.filter(|it| it.to_str().is_ok()))
    };
    let module = text(intern!(py, "__module__"))?;
    let Some((module, name)) = module.zip(text(intern!(py, "__qualname__"))?) else {
        return Ok(None);
    };
    Ok(imported(&module, &name)?.is_some_and(|it| it.is(object)).then_some([module, name]))
}

/// The other way. What has not been imported is left to pickle, and so is the error for what is missing.
pub fn find<'py>(module: &Text<'py>, name: &Text<'py>) -> PyResult<Bound<'py, PyAny>> {
    if let Some(found) = imported(module, name)? {
        return Ok(found);
    }
    let py = module.py();
    // In pickle's opcodes: protocol 4, a global with its two lines, and the end.
    let pickle = [b"\x80\x04c", format!("{module}\n{name}\n.").as_bytes()].concat();
    py.import("pickle")?.call_method1("loads", (PyBytes::new(py, &pickle),))
}

/// Gives a new instance its attributes, whose names are interned as pickle has them.
pub fn restore(object: &Bound<'_, PyAny>, state: &Bound<'_, PyDict>) -> PyResult<()> {
    let attributes = attributes(object)?;
    for (name, value) in state {
        // SAFETY: the call swaps one reference for another, and leaves anything but a `str` alone.
        let name = unsafe {
            let mut pointer = name.into_ptr();
            ffi::PyUnicode_InternInPlace(&raw mut pointer);
            Bound::from_owned_ptr(object.py(), pointer)
        };
        attributes.set_item(name, value)?;
    }
    Ok(())
}
