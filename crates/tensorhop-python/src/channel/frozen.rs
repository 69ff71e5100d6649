//! Reading frozen lists and dicts.

use pyo3::exceptions::{PyIndexError, PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySlice};
use tensorhop::raw::{self, Reader, Token};

use crate::codec::decode::{self, Words};
use crate::codec::keys::{self, Key};
use crate::codec::segments::Segments;
use crate::runtime::cached::Cached;
use crate::runtime::call::Call;

/// What stands for the `nth` key that has no bytes of its own, such as a path or a date.
pub fn stand_in(nth: usize) -> Vec<u8> {
    let mut key = Vec::new();
    Token::Repeat(nth).write(&mut key);
    key
}

#[pyclass(frozen, subclass, extends = Segments, sequence, module = "tensorhop._native")]
pub struct FrozenList(Words);

#[pymethods]
impl FrozenList {
    #[new]
    fn new(py: Python<'_>, segments: Vec<Bound<'_, PyAny>>) -> PyResult<PyClassInitializer<Self>> {
        let base = Segments::open(py, &segments)?;
        let words = Words::of(&base.0);
        Ok(PyClassInitializer::from(base).add_subclass(Self(words)))
    }

    fn __len__(this: &Bound<'_, Self>) -> usize {
        this.as_super().get().0.count()
    }

    fn __getitem__<'py>(
        this: &Bound<'py, Self>,
        index: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (call, frozen) = (Call::new(this.py()), &this.as_super().get().0);
        let (len, item) =
            (frozen.count() as isize, |at| decode::item(&call, frozen, &this.get().0, at));
        if let Ok(slice) = index.cast::<PySlice>() {
            let found = slice.indices(len)?;
            let numbers = (0..found.slicelength as isize).map(|nth| found.start + nth * found.step);
            let items = numbers.map(|at| item(at as usize)).collect::<PyResult<Vec<_>>>()?;
            return Ok(PyList::new(call.py, items)?.into_any());
        }
        match index.extract::<isize>() {
            Ok(at) if (-len..len).contains(&at) => {
                item(if at < 0 { at + len } else { at } as usize)
            }
            Err(error) if !error.is_instance_of::<PyOverflowError>(call.py) => {
                Err(PyTypeError::new_err(format!(
                    "FrozenList indices must be integers or slices, not {}",
                    index.get_type().name()?
                )))
            }
            _ => Err(PyIndexError::new_err("FrozenList index out of range")),
        }
    }
}

#[pyclass(frozen, subclass, extends = Segments, mapping, module = "tensorhop._native")]
pub struct FrozenDict {
    words: Words,
    /// The numbers of the items whose keys have a [`stand_in`]. Each process makes its own.
    others: Cached<Py<PyDict>>,
}

fn key_of<'py>(
    call: &Call<'py>,
    frozen: &raw::Frozen,
    number: usize,
) -> PyResult<Bound<'py, PyAny>> {
    let stored = call.check(frozen.key(number))?;
    match stored.pickle {
        Some(pickle) => decode::unpickle(call.py, pickle),
        None => keys::read(call, &mut Reader(stored.key), 0),
    }
}

impl FrozenDict {
    #[inline]
    fn find(this: &Bound<'_, Self>, key: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
        let (call, frozen) = (Call::new(this.py()), &this.as_super().get().0);
        if let Some(key) = Key::of_any(key)?
            && let Some(number) = call.check(frozen.find(&key.bytes))?
        {
            return Ok(Some(number));
        }
        let others = this.get().others.get_or_make(call.py, || {
            let found = PyDict::new(call.py);
            for nth in 0.. {
                let Some(number) = call.check(frozen.find(&stand_in(nth)))? else { break };
                found.set_item(key_of(&call, frozen, number)?, number)?;
            }
            Ok(found.unbind())
        })?;
        others.bind(call.py).get_item(key)?.map(|number| number.extract()).transpose()
    }

    fn check(this: &Bound<'_, Self>, number: usize) -> PyResult<()> {
        let exists = number < Self::__len__(this);
        if exists { Ok(()) } else { Err(PyIndexError::new_err("there is no such item")) }
    }
}

#[pymethods]
impl FrozenDict {
    #[new]
    fn new(py: Python<'_>, segments: Vec<Bound<'_, PyAny>>) -> PyResult<PyClassInitializer<Self>> {
        let base = Segments::open(py, &segments)?;
        let this = Self { words: Words::of(&base.0), others: Cached::new() };
        Ok(PyClassInitializer::from(base).add_subclass(this))
    }

    fn __len__(this: &Bound<'_, Self>) -> usize {
        this.as_super().get().0.count()
    }

    fn __getitem__<'py>(
        this: &Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::_item(this, Self::find(this, key)?.ok_or_else(|| keys::missing(key))?)
    }

    fn __contains__(this: &Bound<'_, Self>, key: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(Self::find(this, key)?.is_some())
    }

    fn _key<'py>(this: &Bound<'py, Self>, number: usize) -> PyResult<Bound<'py, PyAny>> {
        Self::check(this, number)?;
        key_of(&Call::new(this.py()), &this.as_super().get().0, number)
    }

    fn _item<'py>(this: &Bound<'py, Self>, number: usize) -> PyResult<Bound<'py, PyAny>> {
        Self::check(this, number)?;
        decode::item(&Call::new(this.py()), &this.as_super().get().0, &this.get().words, number)
    }
}
