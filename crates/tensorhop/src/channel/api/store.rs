//! The store of the Rust API, which holds [`Value`]s.
#![allow(unsafe_code)]

use std::time::Duration;

use super::builder::{Build, Builder, forever};
use crate::channel::open::{Naming, Open};
use crate::channel::store::handle::{self, Listing, StoreOptions, Stored};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::message::body::Reader;
use crate::message::value::{Value, with_draft};

/// Snapshots by key, for any number of threads and processes. A `fork` shares it, and so does a name.
///
/// A key is an `Int`, a `Str`, `Bytes`, or a `List` of those, which Python knows as a tuple. A reader
/// gets one whole value and may keep it. Its CPU tensors are private, and its CUDA tensors read-only.
///
/// ```
/// use tensorhop::{Error, Store, Tensor, Value};
///
/// let store = Store::builder().maxbytes(1 << 20).evict().create()?;
/// let decode = || Ok::<_, Error>(Tensor::from_slice(&[2], &[7u8, 9])?.into());
/// store.get_or_create("image", decode, None)?;
/// let Some(Value::Tensor(image)) = store.get("image")? else { unreachable!() };
/// assert_eq!(image.to_vec::<u8>()?, [7, 9]);
/// # Ok::<(), Error>(())
/// ```
pub struct Store(pub(crate) handle::Store);

/// The settings of a new [`Store`].
pub type StoreBuilder = Builder<StoreOptions>;

impl Build for StoreOptions {
    type Channel = Store;

    fn build(self, naming: Naming<'_>) -> Result<Store> {
        handle::Store::create(self, naming, &forever()).map(Store)
    }
}

fn read(stored: &Stored) -> Result<Value> {
    Value::decode(&stored.open(&forever())?)
}

impl StoreBuilder {
    /// The most bytes that its values may come to, on the host and on devices. Past that, a new one
    /// fails with [`Error::OutOfMemory`]. The default, 0, is no limit.
    pub fn maxbytes(mut self, maxbytes: u64) -> Self {
        self.options.maxbytes = maxbytes;
        self
    }

    /// Has values that were not read lately make room instead.
    pub fn evict(mut self) -> Self {
        self.options.evicts = true;
        self
    }
}

impl Store {
    /// Starts describing a new store.
    pub fn builder() -> StoreBuilder {
        StoreBuilder::default()
    }

    /// Joins the store that has this name, waiting for it to appear.
    pub fn open(name: &str, timeout: Option<Duration>) -> Result<Self> {
        handle::Store::open(name, &Deadline::after(timeout)).map(Self)
    }

    /// Makes a snapshot of `value` the key's. It waits until the streams of CUDA tensors have made that.
    pub fn insert(&self, key: impl Into<Value>, value: &Value) -> Result<()> {
        let key = key.into().to_key()?;
        // SAFETY: see `with_draft`.
        with_draft(value, |draft| unsafe { self.0.put(&key, draft, &forever()) })
    }

    /// The value of a key.
    pub fn get(&self, key: impl Into<Value>) -> Result<Option<Value>> {
        self.0.get(&key.into().to_key()?, &forever())?.as_ref().map(read).transpose()
    }

    /// The same, after storing what `make` gives if there is none. Only one caller makes it. The others
    /// wait, for at most `timeout`, and one of them takes over if that fails or is killed.
    pub fn get_or_create<E: From<Error>>(
        &self,
        key: impl Into<Value>,
        make: impl FnOnce() -> Result<Value, E>,
        timeout: Option<Duration>,
    ) -> Result<Value, E> {
        let (key, deadline) = (key.into().to_key()?, Deadline::after(timeout));
        let _claim = loop {
            if let Some(stored) = self.0.get(&key, &deadline)? {
                return Ok(read(&stored)?);
            }
            if let Some(claim) = self.0.claim(&key, &deadline)? {
                break claim;
            }
        };
        // SAFETY: see `with_draft`.
        let stored =
            with_draft(&make()?, |it| unsafe { self.0.put_if_absent(&key, it, &forever()) });
        Ok(read(&stored?)?)
    }

    /// Removes a key's value, and says whether it had one.
    pub fn remove(&self, key: impl Into<Value>) -> Result<bool> {
        self.0.remove(&key.into().to_key()?, None, &forever())
    }

    /// All the keys at one moment.
    pub fn keys(&self) -> Result<Vec<Value>> {
        Value::read_all(Reader(&self.0.next_keys(
            &mut Listing::default(),
            usize::MAX,
            &forever(),
        )?))
    }
}
