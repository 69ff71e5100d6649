//! The latest value of the Rust API.
#![allow(unsafe_code)]

use std::time::Duration;

use crate::channel::latest;
use crate::channel::open::{Naming, Open};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::message::value::{Value, with_draft};

/// One value with many readers, such as model weights or a camera's newest frame.
///
/// ```
/// use tensorhop::{Latest, Value};
///
/// let latest = Latest::new(None)?;
/// latest.publish(&"old".into())?;
/// assert_eq!(latest.publish(&"new".into())?, 2);
/// assert!(matches!(latest.get(0, None)?, (2, Value::Str(text)) if text == "new"));
/// # Ok::<(), tensorhop::Error>(())
/// ```
pub struct Latest(pub(crate) latest::Latest);

impl Latest {
    /// Makes one with no value yet. Names are as for [`Builder::name`](crate::Builder::name).
    pub fn new(name: Option<&str>) -> Result<Self> {
        latest::Latest::create((), Naming::new(name, false), &Deadline::after(None)).map(Self)
    }

    /// Joins the one that has this name, or makes it, as a [builder](crate::Builder::open_or_create) does.
    pub fn open_or_create(name: &str) -> Result<Self> {
        latest::Latest::create((), Naming::Lasting(name), &Deadline::after(None)).map(Self)
    }

    /// Joins the one that has this name, waiting for it to appear.
    pub fn open(name: &str, timeout: Option<Duration>) -> Result<Self> {
        latest::Latest::open(name, &Deadline::after(timeout)).map(Self)
    }

    /// Replaces the value with a snapshot, and returns its version, counted from 1.
    pub fn publish(&self, value: &Value) -> Result<u64> {
        // SAFETY: see `with_draft`.
        with_draft(value, |draft| unsafe { self.0.publish(draft, &Deadline::after(None)) })
    }

    /// Waits for a version after `newer_than`, and returns it with its value, which is read-only.
    pub fn get(&self, newer_than: u64, timeout: Option<Duration>) -> Result<(u64, Value)> {
        let deadline = Deadline::after(timeout);
        let (version, mut delivery) = self.0.get(newer_than, &deadline)?;
        Ok((version, Value::decode(&delivery.open(&deadline)?)?))
    }
}
