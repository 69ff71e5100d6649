//! The keys of stores and frozen dicts. Those that are equal in Python have the same bytes, in every
//! process, which neither `hash` nor pickle gives.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyKeyError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFloat, PyInt, PyString, PyTuple};
use tensorhop::Error;
use tensorhop::raw::{MAX_DEPTH, Reader, Token};

use crate::runtime::cached::intern;
use crate::runtime::call::Call;

pub struct Key {
    pub bytes: Vec<u8>,
    /// Whether [`read`] gives it back with its own types. It does not for `True`, or a named tuple.
    pub is_exact: bool,
    /// Whether `None` and floats are keys too.
    is_wide: bool,
}

/// Whether it is a number such as NumPy's, which samplers give. An array can have `__index__` too.
fn is_integer(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let (py, class) = (object.py(), object.get_type());
    Ok(class.hasattr(intern!(py, "__index__"))? && !class.hasattr(intern!(py, "__len__"))?)
}

impl Key {
    /// For a frozen dict. `None` unless it equals some text, number, `None` or tuple of those.
    #[inline]
    pub fn of_any(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let mut key = Self { bytes: Vec::with_capacity(32), is_exact: true, is_wide: true };
        if key.write(object, 0)?.is_err() {
            return Ok(None);
        }
        let stands_for_it = || {
            let plain = read(&Call::new(object.py()), &mut Reader(&key.bytes), 0)?;
            PyResult::Ok(plain.hash()? == object.hash()? && object.eq(plain)?)
        };
        Ok((key.is_exact || stands_for_it()?).then_some(key))
    }

    /// For a store.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut key = Self { bytes: Vec::with_capacity(32), is_exact: true, is_wide: false };
        match key.write(object, 0)? {
            Ok(()) => Ok(key),
            Err(wrong) if wrong.is_instance_of::<PyTuple>() => Err(PyValueError::new_err(format!(
                "a key nests deeper than {MAX_DEPTH}: flatten it"
            ))),
            Err(wrong) => Err(PyTypeError::new_err(format!(
                "a store's key cannot have a {} in it: use str, int, bytes, or tuples of those",
                wrong.get_type().name()?
            ))),
        }
    }

    fn write_integer(&mut self, number: &Bound<'_, PyAny>) -> PyResult<()> {
        match number.extract() {
            Ok(small) => Token::Int(small).write(&mut self.bytes),
            Err(_) => {
                let text = number.py().import("builtins")?.call_method1("hex", (number,))?;
                Token::BigInt(text.extract::<&str>()?.as_bytes()).write(&mut self.bytes);
            }
        }
        Ok(())
    }

    /// The inner error is the part that cannot be in a key.
    fn write<'py>(
        &mut self,
        object: &Bound<'py, PyAny>,
        depth: usize,
    ) -> PyResult<Result<(), Bound<'py, PyAny>>> {
        let py = object.py();
        if object.is_instance_of::<PyInt>() {
            self.is_exact &= object.is_exact_instance_of::<PyInt>();
            self.write_integer(object)?;
        } else if let Ok(text) = object.cast::<PyString>() {
            self.is_exact &= object.is_exact_instance_of::<PyString>();
            if let Ok(text) = text.to_str() {
                Token::Str(text.as_bytes()).write(&mut self.bytes);
            } else {
                // A file's name can have lone surrogates.
                let class = py.get_type::<PyString>();
                let bytes = class.call_method1("encode", (text, "utf-8", "surrogatepass"))?;
                Token::Str(bytes.extract()?).write(&mut self.bytes);
            }
        } else if let Ok(bytes) = object.cast::<PyBytes>() {
            self.is_exact &= object.is_exact_instance_of::<PyBytes>();
            Token::Bytes(bytes.as_bytes()).write(&mut self.bytes);
        } else if let Some(tuple) = object.cast::<PyTuple>().ok().filter(|_| depth < MAX_DEPTH) {
            self.is_exact &= object.is_exact_instance_of::<PyTuple>();
            Token::Tuple(tuple.len()).write(&mut self.bytes);
            for item in tuple {
                if let Err(wrong) = self.write(&item, depth + 1)? {
                    return Ok(Err(wrong));
                }
            }
        } else if self.is_wide && object.is_none() {
            Token::None.write(&mut self.bytes);
        } else if let Some(number) = object.cast::<PyFloat>().ok().filter(|_| self.is_wide) {
            self.is_exact &= object.is_exact_instance_of::<PyFloat>();
            return self.write_number(object, number.value());
        } else if is_integer(object)? {
            self.is_exact = false;
            self.write_integer(&object.call_method0(intern!(py, "__index__"))?)?;
        } else if self.is_wide
            && !object.get_type().hasattr(intern!(py, "__len__"))?
            // A complex number may equal its real part.
            && let real = object.getattr_opt(intern!(py, "real"))?.unwrap_or_else(|| object.clone())
            && let Ok(value) = real.extract()
        {
            self.is_exact = false;
            return self.write_number(&real, value);
        } else {
            return Ok(Err(object.clone()));
        }
        Ok(Ok(()))
    }

    /// For any number that is near `value`.
    fn write_number<'py>(
        &mut self,
        number: &Bound<'py, PyAny>,
        value: f64,
    ) -> PyResult<Result<(), Bound<'py, PyAny>>> {
        if value.is_nan() {
            return Ok(Err(number.clone()));
        } else if value.fract() != 0.0 {
            Token::Float(value).write(&mut self.bytes);
        } else {
            let class = number.py().get_type::<PyInt>();
            self.is_exact = false;
            self.write_integer(&class.call1((number,)).or_else(|_| class.call1((value,)))?)?;
        }
        Ok(Ok(()))
    }
}

/// The next key of `keys`.
pub fn read<'py>(
    call: &Call<'py>,
    keys: &mut Reader<'_>,
    depth: usize,
) -> PyResult<Bound<'py, PyAny>> {
    let py = call.py;
    match call.check(keys.token())? {
        Token::None => Ok(py.None().into_bound(py)),
        Token::Int(number) => number.into_bound_py_any(py),
        Token::Float(number) => number.into_bound_py_any(py),
        Token::BigInt(text) => py.get_type::<PyInt>().call1((PyBytes::new(py, text), 16)),
        Token::Str(text) => PyString::from_bytes(py, text)
            .map(Bound::into_any)
            .or_else(|_| PyBytes::new(py, text).call_method1("decode", ("utf-8", "surrogatepass"))),
        Token::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Token::Tuple(len) if depth < MAX_DEPTH => {
            let items =
                (0..len).map(|_| read(call, keys, depth + 1)).collect::<PyResult<Vec<_>>>()?;
            Ok(PyTuple::new(py, items)?.into_any())
        }
        _ => call.check(Err(Error::Corrupt("a key is malformed"))),
    }
}

pub fn missing(key: &Bound<'_, PyAny>) -> PyErr {
    // Inside a tuple, since one would be taken for the error's arguments.
    PyKeyError::new_err((key.clone().unbind(),))
}
