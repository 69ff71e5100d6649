//! An ordinary pickle, as the list of pieces that its pickler wrote, on its way through the heap.
//!
//! A pickler passes a large buffer to `write` as it is, right after a header with its length. The
//! message keeps each such header with its buffer. So the receiver can have the pickle's own bytes,
//! or put an out-of-band opcode in the header's place, and use the buffer where it has arrived.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyMemoryView, PySlice};
use smallvec::SmallVec;
use tensorhop::raw::Token;

use super::encode::Encoded;
use crate::arrays::array::describe_bytes;
use crate::arrays::type_tags::OWN_BLOCK_BYTES;
use crate::runtime::cached::{Cached, intern};

// pickle's opcodes.
const BINBYTES: u8 = b'B';
const BINBYTES8: u8 = 0x8e;
const BYTEARRAY8: u8 = 0x96;
const NEXT_BUFFER: u8 = 0x97;
const READONLY_BUFFER: u8 = 0x98;

struct Piece<'py> {
    /// `bytes` or a flat `memoryview`, either of which keeps the memory in place.
    owner: Bound<'py, PyAny>,
    memory: *const [u8],
    is_pickle_buffer: bool,
}

pub struct Pieces<'py>(SmallVec<[Piece<'py>; 2]>);

impl<'py> Piece<'py> {
    fn new(piece: Bound<'py, PyAny>) -> PyResult<Self> {
        static PICKLE_BUFFER: Cached = Cached::new();
        if let Ok(bytes) = piece.cast_exact::<PyBytes>() {
            return Ok(Self { memory: bytes.as_bytes(), owner: piece, is_pickle_buffer: false });
        }
        let py = piece.py();
        let is_pickle_buffer =
            piece.is_exact_instance(PICKLE_BUFFER.import(py, "pickle", "PickleBuffer")?);
        let flat = if is_pickle_buffer { piece.call_method0(intern!(py, "raw"))? } else { piece };
        let (view, owner) = describe_bytes(&flat)?;
        let memory =
            std::ptr::slice_from_raw_parts(view.address as _, view.layout.bytes() as usize);
        Ok(Self { owner, memory, is_pickle_buffer })
    }

    fn as_bytes(&self) -> Option<&[u8]> {
        self.owner.cast_exact::<PyBytes>().ok().map(|bytes| bytes.as_bytes())
    }

    /// If this is a buffer, the end of `previous` that announces it.
    fn header_in<'a>(&self, previous: &'a Self) -> Option<&'a [u8]> {
        let previous = previous.as_bytes().filter(|_| self.is_pickle_buffer)?;
        let len = (self.memory.len() as u64).to_le_bytes();
        [(BYTEARRAY8, 8), (BINBYTES8, 8), (BINBYTES, 4)].into_iter().find_map(|(opcode, width)| {
            let header = &previous[previous.len().checked_sub(1 + width)?..];
            (header[0] == opcode && header[1..] == len[..width]).then_some(header)
        })
    }

    /// Adds its first `len` bytes to a message.
    fn encode(&self, len: usize, encoded: &mut Encoded<'py>) -> PyResult<()> {
        if let Some(bytes) = self.as_bytes().filter(|_| len < OWN_BLOCK_BYTES) {
            Token::Bytes(&bytes[..len]).write(&mut encoded.body);
            return Ok(());
        }
        let start = PySlice::new(self.owner.py(), 0, len as isize, 1);
        let (view, owner) = describe_bytes(&PyMemoryView::from(&self.owner)?.get_item(start)?)?;
        Token::Tensor(encoded.views.len()).write(&mut encoded.body);
        encoded.views.push(view);
        encoded.owners.push(owner);
        Ok(())
    }
}

impl<'py> Pieces<'py> {
    pub fn new(pieces: impl IntoIterator<Item = Bound<'py, PyAny>>) -> PyResult<Self> {
        pieces.into_iter().map(Piece::new).collect::<PyResult<_>>().map(Self)
    }

    pub fn size(&self) -> usize {
        self.0.iter().map(|piece| piece.memory.len()).sum()
    }

    /// For a system call to read. Another thread may write to a buffer meanwhile.
    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the owners keep the bytes in place, and only the kernel reads them.
        self.0.iter().filter(|it| !it.memory.is_empty()).map(|it| unsafe { &*it.memory })
    }

    /// A list of the pieces, in which a buffer is a pair of its header and itself.
    pub fn encode(&self) -> PyResult<Encoded<'py>> {
        let (mut encoded, mut header) = (Encoded::default(), None);
        Token::List(self.0.len()).write(&mut encoded.body);
        for (index, piece) in self.0.iter().enumerate() {
            if let Some(header) = header {
                Token::Tuple(2).write(&mut encoded.body);
                Token::Bytes(header).write(&mut encoded.body);
            }
            header = self.0.get(index + 1).and_then(|next| next.header_in(piece));
            piece.encode(piece.memory.len() - header.map_or(0, <[u8]>::len), &mut encoded)?;
        }
        encoded.send_unshared_arrays_by_value();
        Ok(encoded)
    }
}

/// Such a pickle, once it has arrived.
#[pyclass(frozen, get_all, module = "tensorhop._native")]
pub struct HeapPickle {
    /// The pickle as it was written.
    in_band: Vec<Py<PyAny>>,
    /// The same with `buffers` out of band. No piece is empty.
    pieces: Vec<Py<PyAny>>,
    buffers: Vec<Py<PyAny>>,
}

impl HeapPickle {
    /// `start` is whatever came before the message's pieces.
    pub fn after(start: &[u8], message: &Bound<'_, PyAny>) -> PyResult<Self> {
        let bytes = |bytes: &[u8]| PyBytes::new(message.py(), bytes).into_any().unbind();
        let (mut in_band, mut pieces, mut buffers) = (vec![bytes(start)], vec![], vec![]);
        for piece in message.cast::<PyList>()? {
            if let Ok((header, buffer)) = piece.extract::<(Bound<'_, PyBytes>, Bound<'_, PyAny>)>()
            {
                pieces.push(bytes(match header.as_bytes().first() {
                    Some(&BYTEARRAY8) => &[NEXT_BUFFER],
                    _ => &[NEXT_BUFFER, READONLY_BUFFER],
                }));
                in_band.extend([header.into_any().unbind(), buffer.clone().unbind()]);
                buffers.push(buffer.unbind());
            } else if !piece.is_empty()? {
                in_band.push(piece.clone().unbind());
                pieces.push(piece.unbind());
            }
        }
        Ok(Self { in_band, pieces, buffers })
    }
}

#[pymethods]
impl HeapPickle {
    /// From what `receive` gives for a ticket of `send_pickle`.
    #[new]
    fn new(message: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::after(&[], message)
    }
}
