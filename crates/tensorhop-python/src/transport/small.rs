//! A pipe's small messages, such as the steps of a vector environment.
//!
//! NumPy's scalars and tiny arrays cost pickle ten times what plain values do. So a message with those
//! is written here, as an ordinary pickle that needs only NumPy to load. That begins by naming each of
//! NumPy's functions that it uses, and a reader here looks those up itself, which is quicker than pickle's
//! import.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use crate::codec::decode::unpickler;
use crate::codec::frameworks::{self, Handler};
use crate::codec::objects::Number;
use crate::codec::usual::pickles_as_usual;
use crate::runtime::cached::{Cached, intern};

/// Each object takes one of these, and text or an array one more for each 64 bytes.
const ROOM: usize = 256;

// pickle's opcodes.
const PROTOCOL_4: &[u8] = b"\x80\x04";
const GLOBAL_OF_NUMPY: &[u8] = b"cnumpy\n";
const MEMOIZE_AND_POP: &[u8] = b"\x940";
const NEXT_BUFFER: u8 = 0x97;
const BINGET: u8 = b'h';
const MARK: u8 = b'(';
const TUPLE_AND_REDUCE: &[u8] = b"tR";

#[derive(Default)]
struct Writer {
    body: Vec<u8>,
    /// NumPy's names, by their places in pickle's memo.
    names: SmallVec<[String; 2]>,
    /// The addresses of its containers and arrays. Only pickle keeps one that recurs as one object.
    seen: SmallVec<[usize; 8]>,
    recurs: bool,
    used: usize,
}

impl Writer {
    fn sized(&mut self, opcode: u8, bytes: &[u8]) -> bool {
        self.used += bytes.len() / 64;
        if self.used <= ROOM {
            self.body.push(opcode);
            self.body.extend((bytes.len() as u32).to_le_bytes());
            self.body.extend(bytes);
        }
        self.used <= ROOM
    }

    fn int(&mut self, number: i64) {
        match u8::try_from(number) {
            Ok(byte) => self.body.extend([b'K', byte]),
            Err(_) => self.body.extend([0x8a, 8].into_iter().chain(number.to_le_bytes())),
        }
    }

    /// Its arguments come next, and then `TUPLE_AND_REDUCE`.
    fn begin_call(&mut self, name: &str) {
        let place = self.names.iter().position(|known| known == name).unwrap_or_else(|| {
            self.names.push(name.into());
            self.names.len() - 1
        });
        self.body.extend([BINGET, place as u8, MARK]);
    }

    fn note(&mut self, object: &Bound<'_, PyAny>) {
        self.recurs |= self.seen.contains(&(object.as_ptr() as usize));
        self.seen.push(object.as_ptr() as usize);
    }

    fn items<'py>(
        &mut self,
        start: &[u8],
        items: impl Iterator<Item = Bound<'py, PyAny>>,
        end: u8,
    ) -> PyResult<bool> {
        self.body.extend(start);
        for item in items {
            if !self.write(&item)? {
                return Ok(false);
            }
        }
        self.body.push(end);
        Ok(true)
    }

    /// False if the object is too large, or needs the whole pickler.
    fn write(&mut self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.used += 1;
        if self.used > ROOM {
            return Ok(false);
        } else if let Ok(text) = object.cast_exact::<PyString>() {
            let is_short = text.len()? <= 64 * ROOM;
            return Ok(is_short && text.to_str().is_ok_and(|it| self.sized(b'X', it.as_bytes())));
        } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            return Ok(self.sized(b'B', bytes.as_bytes()));
        } else if let Ok(number) = object.cast_exact::<PyInt>() {
            return Ok(number.extract().map(|number| self.int(number)).is_ok());
        } else if let Ok(number) = object.cast_exact::<PyFloat>() {
            self.body.extend([b'G'].into_iter().chain(number.value().to_be_bytes()));
        } else if let Ok(flag) = object.cast_exact::<PyBool>() {
            self.body.push(if flag.is_true() { 0x88 } else { 0x89 });
        } else if object.is_none() {
            self.body.push(b'N');
        } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
            // There is only one empty tuple.
            if !tuple.is_empty() {
                self.note(object);
            }
            return self.items(b"(", tuple.iter(), b't');
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            self.note(object);
            return self.items(b"](", list.iter(), b'e');
        } else if let Ok(dict) = object.cast_exact::<PyDict>() {
            self.note(object);
            // Taken at once, since the first of a type runs Python code.
            let items = dict.iter().take(ROOM).flat_map(|(key, value)| [key, value]);
            return self.items(b"}(", items.collect::<SmallVec<[_; 16]>>().into_iter(), b'u');
        } else {
            return self.write_numpys(object);
        }
        Ok(true)
    }

    fn write_numpys(&mut self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        let class = object.get_type();
        if frameworks::is_known(object) {
            return Ok(pickles_as_usual(&class)? && self.write_array(object)?);
        }
        let Some(number) = Number::of(&class)? else { return Ok(false) };
        let Some(value) = number.value(object)? else { return Ok(false) };
        // NumPy 1 knows only this name.
        let name = class.name()?;
        self.begin_call(if number == Number::Bool { "bool_" } else { name.to_str()? });
        let is_written = pickles_as_usual(&class)? && self.write(&value)?;
        self.body.extend(TUPLE_AND_REDUCE);
        Ok(is_written)
    }

    /// As `array(ndarray(shape, dtype, bytes))`, which is writable and owns its memory.
    fn write_array(&mut self, array: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Some(Handler::Buffers(buffers)) = frameworks::reader(array)? else { return Ok(false) };
        let Some(view) = buffers.get().describe(array)? else { return Ok(false) };
        let layout = &view.layout;
        if layout.is_empty() || !layout.is_contiguous() || view.shared_memory().is_some() {
            return Ok(false);
        }
        self.note(array);
        self.begin_call("array");
        self.begin_call("ndarray");
        self.body.push(MARK);
        layout.shape().iter().for_each(|&size| self.int(size));
        self.body.push(b't');
        let dtype = buffers.get().name_of(&view).bind(array.py()).cast::<PyString>()?;
        // SAFETY: the array is dense, and no Python code has run since it was described.
        let bytes =
            unsafe { std::slice::from_raw_parts(view.address as _, layout.bytes() as usize) };
        let fits = self.sized(b'X', dtype.to_str()?.as_bytes()) && self.sized(b'B', bytes);
        self.body.extend([TUPLE_AND_REDUCE; 2].into_iter().flatten());
        Ok(fits)
    }
}

/// The pickle of a few scalars, short texts and tiny arrays in plain containers. `None` for anything else.
pub fn dumps(object: &Bound<'_, PyAny>) -> PyResult<Option<Vec<u8>>> {
    static DUMPS: Cached = Cached::new();
    let mut writer = Writer { body: Vec::with_capacity(128), ..Writer::default() };
    if !writer.write(object)? {
        return Ok(None);
    }
    if writer.names.is_empty() {
        // pickle is as quick, and gives the very bytes that the standard library would send.
        let pickle = DUMPS.import(object.py(), "pickle", "dumps")?.call1((object,))?;
        return Ok(Some(pickle.cast::<PyBytes>()?.as_bytes().to_vec()));
    }
    let mut pickle = Vec::with_capacity(64 + writer.body.len());
    pickle.extend(PROTOCOL_4);
    for name in &writer.names {
        pickle.extend(
            [GLOBAL_OF_NUMPY, name.as_bytes(), b"\n", MEMOIZE_AND_POP].into_iter().flatten(),
        );
    }
    pickle.extend(writer.body);
    pickle.push(b'.');
    Ok((!writer.recurs).then_some(pickle))
}

/// A message's object if it is short and has no tickets, and otherwise the message itself.
#[pyfunction]
pub fn load_small(message: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    const SHORT_BYTES: usize = 4096;
    let is_simple = |it: &&Bound<'_, PyBytes>| {
        let bytes = it.as_bytes();
        bytes.len() < SHORT_BYTES && memchr::memmem::find(bytes, b"tensorhop.").is_none()
    };
    message
        .cast_exact::<PyBytes>()
        .ok()
        .filter(is_simple)
        .map_or_else(|| Ok(message.clone()), loads)
}

/// `pickle.loads`. The names that `dumps` begins with become out-of-band buffers, which can be any object.
fn loads<'py>(pickle: &Bound<'py, PyBytes>) -> PyResult<Bound<'py, PyAny>> {
    static NUMPY: Cached = Cached::new();
    let (py, bytes) = (pickle.py(), pickle.as_bytes());
    let next_name = |rest: &'_ [u8]| {
        let length = memchr::memchr(b'\n', rest.strip_prefix(GLOBAL_OF_NUMPY)?)?;
        let end = GLOBAL_OF_NUMPY.len() + length;
        rest[end + 1..].starts_with(MEMOIZE_AND_POP).then_some(end)
    };
    let Some(mut rest) = bytes.strip_prefix(PROTOCOL_4).filter(|it| next_name(it).is_some()) else {
        return unpickler(py)?.call1((pickle,));
    };
    let numpy = NUMPY.get_or_make(py, || Ok(py.import("numpy")?.into_any().unbind()))?.bind(py);
    let (mut quicker, found) = (Vec::with_capacity(bytes.len()), PyList::empty(py));
    quicker.extend(PROTOCOL_4);
    while let Some(end) = next_name(rest) {
        let name = PyString::from_bytes(py, &rest[GLOBAL_OF_NUMPY.len()..end])?;
        found.append(numpy.getattr(name)?)?;
        quicker.push(NEXT_BUFFER);
        quicker.extend(MEMOIZE_AND_POP);
        rest = &rest[end + 1 + MEMOIZE_AND_POP.len()..];
    }
    quicker.extend(rest);
    let options = PyDict::new(py);
    options.set_item(intern!(py, "buffers"), found)?;
    unpickler(py)?.call((PyBytes::new(py, &quicker),), Some(&options))
}
