//! All that an object refers to, at any depth.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rustc_hash::FxHashMap;

/// Scalars and text are left out: they lead nowhere, and are never copied.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Graph {
    objects: Vec<Py<PyAny>>,
    /// Each object's place in `objects`, by its address.
    places: FxHashMap<usize, usize>,
    /// The places of an object and of one that refers to it.
    references: Vec<(usize, usize)>,
}

fn is_atom(object: &Bound<'_, PyAny>) -> bool {
    object.is_exact_instance_of::<PyString>()
        || object.is_exact_instance_of::<PyInt>()
        || object.is_exact_instance_of::<PyFloat>()
        || object.is_exact_instance_of::<PyBool>()
        || object.is_exact_instance_of::<PyBytes>()
        || object.is_none()
}

impl Graph {
    fn place_of(&mut self, object: Bound<'_, PyAny>) -> usize {
        *self.places.entry(object.as_ptr() as usize).or_insert_with(|| {
            self.objects.push(object.unbind());
            self.objects.len() - 1
        })
    }
}

#[pymethods]
impl Graph {
    /// `parts_of` gives what any object but a dict, list or tuple refers to.
    #[new]
    fn new<'py>(root: Bound<'py, PyAny>, parts_of: &Bound<'py, PyAny>) -> PyResult<Self> {
        let (py, mut parts) = (root.py(), Vec::new());
        let mut graph =
            Self { objects: Vec::new(), places: FxHashMap::default(), references: Vec::new() };
        let mut next = graph.place_of(root);
        while let Some(object) = graph.objects.get(next).map(|object| object.bind(py).clone()) {
            if let Ok(dict) = object.cast_exact::<PyDict>() {
                parts.extend(dict.iter().flat_map(|(key, value)| [key, value]));
            } else if let Ok(list) = object.cast_exact::<PyList>() {
                parts.extend(list);
            } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
                parts.extend(tuple);
            } else {
                parts.extend(parts_of.call1((object,))?.cast_into::<PyList>()?);
            }
            for part in parts.drain(..).filter(|part| !is_atom(part)) {
                let place = graph.place_of(part);
                graph.references.push((place, next));
            }
            next += 1;
        }
        Ok(graph)
    }

    /// The objects that neither are nor lead to one with these ids, each under its own id.
    fn apart_from<'py>(&self, py: Python<'py>, ids: Vec<usize>) -> PyResult<Bound<'py, PyDict>> {
        let mut references = self.references.clone();
        references.sort_unstable();
        let mut leads = vec![false; self.objects.len()];
        let mut pending = Vec::from_iter(ids.iter().filter_map(|id| self.places.get(id).copied()));
        while let Some(place) = pending.pop() {
            if !std::mem::replace(&mut leads[place], true) {
                let from = &references[references.partition_point(|it| it.0 < place)..];
                pending.extend(from.iter().take_while(|it| it.0 == place).map(|it| it.1));
            }
        }
        let others = PyDict::new(py);
        for (object, _) in self.objects.iter().zip(leads).filter(|(_, leads)| !leads) {
            others.set_item(object.as_ptr() as usize, object)?;
        }
        Ok(others)
    }
}
