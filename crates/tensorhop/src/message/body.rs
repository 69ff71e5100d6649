//! A message's body: one value, as a tag byte and its content.
//!
//! Numbers take seven bits to a byte, the lowest first, and the smallest lie in the tag itself.
//! Containers give their length, and their items follow. A tensor is its index in the message's
//! table, and text that occurs again refers to its first occurrence. Whatever this cannot say
//! travels as one pickle, which only Python reads.
#![allow(missing_docs)]

use zerocopy::FromBytes;

use crate::error::{Error, Result};

/// How deep containers may nest in this form.
pub const MAX_DEPTH: usize = 64;

/// One step of a body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// UTF-8, not yet checked.
    Str(&'a [u8]),
    Bytes(&'a [u8]),
    List(usize),
    Tuple(usize),
    /// Keys and values alternate.
    Map(usize),
    Tensor(usize),
    Pickle(&'a [u8]),
    /// An earlier `Str`, `Word`, `Bytes`, `LongBytes` or `Named` again, by the place of its end among
    /// all of those, from 0.
    Repeat(usize),
    /// Bytes that lie in the tensor with this index, since the body is copied several times.
    LongBytes(usize),
    /// In a frozen container, a `Str` that is common to many items, by its place among those.
    Word(usize),
    /// A frozen container, which has this many segments. Each follows as a `Tensor`.
    Frozen(usize),
    /// In a key, an integer that 64 bits cannot hold, as hexadecimal text.
    BigInt(&'a [u8]),
    /// A Python function or class. Its module and its name follow, as `Str`.
    Named,
    /// A Python object. Four values follow: its class, the tuple of arguments for `__new__`, and then
    /// its items and its attributes, each a `Map` or `None`.
    Object,
}

/// The tags from these on are the first `Word`s, and the first `Int`s.
const SHORT_WORD: u8 = 64;
const SHORT_INT: u8 = 128;

impl Token<'_> {
    #[inline]
    pub fn write(self, body: &mut Vec<u8>) {
        let (tag, mut number, bytes) = match self {
            Self::None => return body.push(0),
            Self::Named => return body.push(17),
            Self::Object => return body.push(18),
            Self::Bool(value) => return body.push(1 + u8::from(value)),
            Self::Int(value @ 0..128) => return body.push(SHORT_INT + value as u8),
            Self::Word(index @ 0..64) => return body.push(SHORT_WORD + index as u8),
            // The sign goes in the lowest bit.
            Self::Int(value) => (3, (value << 1 ^ value >> 63) as u64, &[][..]),
            Self::Float(value) => {
                body.push(4);
                return body.extend_from_slice(&value.to_le_bytes());
            }
            Self::Str(bytes) => (5, bytes.len() as u64, bytes),
            Self::Bytes(bytes) => (6, bytes.len() as u64, bytes),
            Self::List(len) => (7, len as u64, &[][..]),
            Self::Tuple(len) => (8, len as u64, &[][..]),
            Self::Map(len) => (9, len as u64, &[][..]),
            Self::Tensor(index) => (10, index as u64, &[][..]),
            Self::Pickle(bytes) => (11, bytes.len() as u64, bytes),
            Self::Repeat(index) => (12, index as u64, &[][..]),
            Self::LongBytes(index) => (13, index as u64, &[][..]),
            Self::Word(index) => (14, index as u64, &[][..]),
            Self::Frozen(len) => (15, len as u64, &[][..]),
            Self::BigInt(text) => (16, text.len() as u64, text),
        };
        body.push(tag);
        while number >= 128 {
            body.push(number as u8 | 128);
            number >>= 7;
        }
        body.push(number as u8);
        body.extend_from_slice(bytes);
    }
}

/// Reads from bytes that may be anything.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

pub(crate) fn malformed() -> Error {
    Error::Corrupt("a message is malformed")
}

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn read<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| malformed())?;
        self.0 = rest;
        Ok(value)
    }

    #[inline]
    fn bytes(&mut self, len: u64) -> Result<&'a [u8]> {
        let (bytes, rest) = self.0.split_at_checked(len as usize).ok_or_else(malformed)?;
        self.0 = rest;
        Ok(bytes)
    }

    #[inline]
    fn number(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.read::<u8>()?;
            number |= u64::from(byte & 127) << shift;
            if byte < 128 {
                return Ok(number);
            }
        }
        Err(malformed())
    }

    /// The next token. A container's length is no more than the bytes that are left.
    #[inline(always)]
    pub fn token(&mut self) -> Result<Token<'a>> {
        let tag = self.read::<u8>()?;
        let number = match tag {
            0 => return Ok(Token::None),
            17 => return Ok(Token::Named),
            18 => return Ok(Token::Object),
            1 | 2 => return Ok(Token::Bool(tag == 2)),
            4 => return self.read().map(Token::Float),
            SHORT_INT.. => return Ok(Token::Int((tag - SHORT_INT).into())),
            SHORT_WORD.. => return Ok(Token::Word((tag - SHORT_WORD).into())),
            _ => self.number()?,
        };
        Ok(match tag {
            3 => Token::Int((number >> 1) as i64 ^ -((number & 1) as i64)),
            5 => Token::Str(self.bytes(number)?),
            6 => Token::Bytes(self.bytes(number)?),
            7..=9 | 15 if number > self.0.len() as u64 => return Err(malformed()),
            7 => Token::List(number as usize),
            8 => Token::Tuple(number as usize),
            9 => Token::Map(number as usize),
            10 => Token::Tensor(number as usize),
            11 => Token::Pickle(self.bytes(number)?),
            12 => Token::Repeat(number as usize),
            13 => Token::LongBytes(number as usize),
            14 => Token::Word(number as usize),
            15 => Token::Frozen(number as usize),
            16 => Token::BigInt(self.bytes(number)?),
            _ => return Err(malformed()),
        })
    }
}
