//! The messages that Rust and Python both read, and the frozen containers of those.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::body::{MAX_DEPTH, Reader, Token, malformed};
use super::frozen::building::Freezer;
use super::frozen::reading::{self, Item, StoredKey};
use super::open::Contents;
use super::seal::Draft;
use crate::cuda::Keepalive;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::tensor::handle::Tensor;
use crate::tensor::memory::Device;
use crate::tensor::{access, view::Sources};

/// A message: tensors and plain scalars, in lists and string-keyed maps.
///
/// Python sends and receives these as `None`, `bool`, `int`, `float`, `str`, `bytes`, `list` (or
/// `tuple`), `dict` and tensors, with no pickle.
///
/// ```
/// use tensorhop::{Tensor, Value};
///
/// let image = Tensor::from_slice(&[2], &[7u8, 9])?;
/// let message = Value::from([("image", image.into()), ("id", 4.into())]);
/// assert!(matches!(message.get("id"), Some(Value::Int(4))));
/// # Ok::<(), tensorhop::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(String),
    Bytes(Vec<u8>),
    Tensor(Tensor),
    List(Vec<Value>),
    Map(BTreeMap<String, Value>),
    Frozen(Frozen),
}

macro_rules! conversions {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

conversions!(bool => Bool, i32 => Int, i64 => Int, f64 => Float, &str => Str, String => Str);
conversions!(&[u8] => Bytes, Frozen => Frozen);
conversions!(Tensor => Tensor, Vec<Value> => List, BTreeMap<String, Value> => Map);

impl<const N: usize> From<[(&str, Value); N]> for Value {
    fn from(entries: [(&str, Value); N]) -> Self {
        Self::Map(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }
}

/// The tensors of a value, which keep their memory for as long as they are borrowed.
struct Borrowed<'a>(&'a [&'a Tensor]);

impl Sources for Borrowed<'_> {
    fn while_readable(&self, copy: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let _no_writer = access::read(self.0.iter().map(|tensor| &*tensor.memory));
        copy()
    }

    fn keep(&self) -> Keepalive {
        Box::new(self.0.iter().map(|&tensor| tensor.clone()).collect::<Vec<_>>())
    }
}

/// Calls `send` with a draft whose views are valid, and whose sources keep them so.
pub(crate) fn with_draft<T>(
    value: &Value,
    send: impl FnOnce(&Draft<'_>) -> Result<T>,
) -> Result<T> {
    let (mut body, mut tensors) = (Vec::with_capacity(128), SmallVec::<[_; 2]>::new());
    let mut found = |tensor| {
        tensors.push(tensor);
        tensors.len() - 1
    };
    value.encode(&mut body, &mut found, 0)?;
    let views: SmallVec<[_; 2]> = tensors.iter().map(|tensor| tensor.view()).collect();
    send(&Draft { views: &views, body: &body, sources: &Borrowed(&tensors) })
}

/// The same for a draft of a message that has been opened.
pub(crate) fn with_copy_of<T>(
    contents: &Contents,
    send: impl FnOnce(&Draft<'_>) -> Result<T>,
) -> Result<T> {
    let (tensors, views): (Vec<_>, Vec<_>) =
        contents.tensors.iter().map(|it| (it, it.view())).unzip();
    send(&Draft { views: &views, body: contents.body().0, sources: &Borrowed(&tensors) })
}

fn python_only(what: &str) -> Error {
    Error::Invalid(format!(
        "the message holds {what}, which only Python can read: send tensors, None, bool, int, \
         float, str and bytes, in plain lists and dicts with str keys"
    ))
}

impl Value {
    /// The entry of a map.
    pub fn get(&self, key: &str) -> Option<&Self> {
        if let Self::Map(map) = self { map.get(key) } else { None }
    }

    /// The tensor, if it is one.
    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub(crate) fn encode<'a>(
        &'a self,
        body: &mut Vec<u8>,
        found: &mut dyn FnMut(&'a Tensor) -> usize,
        depth: usize,
    ) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(Error::Invalid(format!(
                "a value nests deeper than {MAX_DEPTH}: flatten it"
            )));
        }
        match self {
            Self::None => Token::None.write(body),
            Self::Bool(value) => Token::Bool(*value).write(body),
            Self::Int(value) => Token::Int(*value).write(body),
            Self::Float(value) => Token::Float(*value).write(body),
            Self::Str(text) => Token::Str(text.as_bytes()).write(body),
            Self::Bytes(bytes) => Token::Bytes(bytes).write(body),
            Self::Tensor(tensor) => Token::Tensor(found(tensor)).write(body),
            Self::Frozen(frozen) => {
                let segments = frozen.0.segments();
                Token::Frozen(segments.len()).write(body);
                segments.iter().for_each(|segment| Token::Tensor(found(segment)).write(body));
            }
            Self::List(items) => {
                Token::List(items.len()).write(body);
                items.iter().try_for_each(|item| item.encode(body, found, depth + 1))?;
            }
            Self::Map(map) => {
                Token::Map(map.len()).write(body);
                for (key, value) in map {
                    Token::Str(key.as_bytes()).write(body);
                    value.encode(body, found, depth + 1)?;
                }
            }
        }
        Ok(())
    }

    /// Appends the form in which it is a key, which is the same for an equal key from Python.
    fn encode_as_key(&self, key: &mut Vec<u8>, depth: usize) -> Result<()> {
        match self {
            Self::Int(value) => Token::Int(*value).write(key),
            Self::Str(text) => Token::Str(text.as_bytes()).write(key),
            Self::Bytes(bytes) => Token::Bytes(bytes).write(key),
            Self::List(items) if depth < MAX_DEPTH => {
                Token::Tuple(items.len()).write(key);
                items.iter().try_for_each(|item| item.encode_as_key(key, depth + 1))?;
            }
            _ => {
                return Err(Error::Invalid(format!(
                    "a key must be an Int, a Str, Bytes, or a List of those at most {MAX_DEPTH} deep"
                )));
            }
        }
        Ok(())
    }

    pub(crate) fn to_key(&self) -> Result<Vec<u8>> {
        let mut key = Vec::new();
        self.encode_as_key(&mut key, 0).map(|()| key)
    }

    pub(crate) fn decode(contents: &Contents) -> Result<Self> {
        Self::read(contents.body(), &contents.tensors, None)
    }

    /// `frozen` is the container that it is an item of.
    pub(crate) fn read(
        body: Reader<'_>,
        tensors: &[Tensor],
        frozen: Option<&reading::Frozen>,
    ) -> Result<Self> {
        Decoder { body, tensors, frozen, texts: SmallVec::new() }.read(0)
    }

    /// Values without tensors that follow one another.
    pub(crate) fn read_all(body: Reader<'_>) -> Result<Vec<Self>> {
        let mut decoder = Decoder { body, tensors: &[], frozen: None, texts: SmallVec::new() };
        std::iter::from_fn(|| (!decoder.body.0.is_empty()).then(|| decoder.read(0))).collect()
    }
}

struct Decoder<'a> {
    body: Reader<'a>,
    tensors: &'a [Tensor],
    frozen: Option<&'a reading::Frozen>,
    /// Each `Str`, `Bytes` and `LongBytes` so far.
    texts: SmallVec<[Token<'a>; 8]>,
}

impl Decoder<'_> {
    fn read(&mut self, depth: usize) -> Result<Value> {
        let mut token = self.body.token()?;
        if let Token::Word(index) = token {
            token = Token::Str(self.frozen.ok_or_else(malformed)?.word(index)?);
        }
        match token {
            Token::Str(_) | Token::Bytes(_) | Token::LongBytes(_) => self.texts.push(token),
            Token::Repeat(index) => token = *self.texts.get(index).ok_or_else(malformed)?,
            _ => {}
        }
        Ok(match token {
            _ if depth > MAX_DEPTH => return Err(malformed()),
            Token::None => Value::None,
            Token::Bool(value) => Value::Bool(value),
            Token::Int(value) => Value::Int(value),
            Token::Float(value) => Value::Float(value),
            Token::Str(text) => {
                Value::Str(std::str::from_utf8(text).map_err(|_| malformed())?.into())
            }
            Token::Bytes(bytes) => Value::Bytes(bytes.into()),
            Token::LongBytes(index) => {
                let is_flat = |it: &&Tensor| it.device() == Device::Cpu && it.strides() == [1];
                let tensor = self.tensors.get(index).filter(is_flat).ok_or_else(malformed)?;
                Value::Bytes(tensor.to_bytes()?)
            }
            Token::Tensor(index) => {
                Value::Tensor(self.tensors.get(index).ok_or_else(malformed)?.clone())
            }
            Token::List(len) | Token::Tuple(len) => {
                Value::List((0..len).map(|_| self.read(depth + 1)).collect::<Result<_>>()?)
            }
            Token::Map(len) => {
                let entry = |_| match self.read(depth + 1)? {
                    Value::Str(key) => Ok((key, self.read(depth + 1)?)),
                    _ => Err(python_only("a key that is not a string")),
                };
                Value::Map((0..len).map(entry).collect::<Result<_>>()?)
            }
            Token::Pickle(_) | Token::Named | Token::Object => {
                return Err(python_only("a pickled object"));
            }
            Token::BigInt(_) => return Err(python_only("an integer of more than 64 bits")),
            Token::Frozen(len) => {
                let segment = |_| match self.body.token()? {
                    Token::Tensor(at) => {
                        Ok(self.tensors.get(at).ok_or_else(malformed)?.memory.clone())
                    }
                    _ => Err(malformed()),
                };
                let segments = (0..len).map(segment).collect::<Result<_>>()?;
                Value::Frozen(Frozen(reading::Frozen::new(segments)?.into()))
            }
            Token::Repeat(_) | Token::Word(_) => unreachable!("it was replaced above"),
        })
    }
}

/// A read-only list or ordered map, which is held once however many processes have it. Python knows it
/// as a `FrozenList` or a `FrozenDict`.
///
/// As a [`Value`] it travels by reference. Reading takes no lock, and gives a private copy of the item.
///
/// ```
/// use tensorhop::{Frozen, Value};
///
/// let labels = Frozen::from_entries([("cat", 3), ("dog", 5)].map(|(k, v)| (k.into(), v.into())))?;
/// assert!(matches!(labels.find("dog")?, Some(Value::Int(5))));
/// assert!(matches!(labels.get(0)?, Some(Value::Int(3))));
/// # Ok::<(), tensorhop::Error>(())
/// ```
#[derive(Clone)]
pub struct Frozen(pub(crate) Arc<reading::Frozen>);

impl Frozen {
    fn build(is_map: bool, entries: impl Iterator<Item = (Option<Value>, Value)>) -> Result<Self> {
        let (mut freezer, deadline) = (Freezer::new(is_map)?, Deadline::after(None));
        for (key, item) in entries {
            let key = key.as_ref().map(Value::to_key).transpose()?;
            let key = key.as_ref().map(|key| StoredKey { key, pickle: None });
            // SAFETY: see `with_draft`.
            with_draft(&item, |draft| unsafe { freezer.push(key.as_ref(), draft, &deadline) })?;
        }
        Ok(Self(Arc::new(freezer.finish(&deadline)?)))
    }

    /// A list of copies of `items`, whose tensors must be on the CPU.
    pub fn from_items(items: impl IntoIterator<Item = Value>) -> Result<Self> {
        Self::build(false, items.into_iter().map(|item| (None, item)))
    }

    /// A map. Its keys must differ, and are as those of a [`Store`](crate::Store).
    pub fn from_entries(entries: impl IntoIterator<Item = (Value, Value)>) -> Result<Self> {
        Self::build(true, entries.into_iter().map(|(key, item)| (Some(key), item)))
    }

    /// The number of items.
    pub fn len(&self) -> usize {
        self.0.count()
    }

    /// Whether it has no items.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The item at `index`, in a list or a map.
    pub fn get(&self, index: usize) -> Result<Option<Value>> {
        let read = || match self.0.item(index)? {
            Item::Plain(body) => Value::read(body, &[], Some(&self.0)),
            Item::WithTensors(it) => Value::read(it.body(), &it.tensors, Some(&self.0)),
        };
        (index < self.len()).then(read).transpose()
    }

    /// The key of the item at `index`. A list has none.
    pub fn key(&self, index: usize) -> Result<Option<Value>> {
        let read = || Value::read(Reader(self.0.key(index)?.key), &[], None);
        (index < self.len() && self.0.is_map()).then(read).transpose()
    }

    /// The item that has this key.
    pub fn find(&self, key: impl Into<Value>) -> Result<Option<Value>> {
        self.0.find(&key.into().to_key()?)?.map_or(Ok(None), |index| self.get(index))
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frozen")
            .field("len", &self.len())
            .field("is_map", &self.0.is_map())
            .finish()
    }
}
