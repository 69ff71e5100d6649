//! Hands CPU and CUDA tensors between processes in microseconds, and survives the death of either
//! side. Linux only, with no daemon. The Python package of the same name is built on this crate,
//! and the two exchange [`Value`]s over a named [`Queue`], [`Topic`], [`Latest`], [`Store`] or [`Service`].
//!
//! ```
//! use tensorhop::{Queue, Tensor, Value};
//!
//! let queue = Queue::builder().maxsize(8).create()?;
//! let image = Tensor::from_slice(&[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
//! queue.put(&Value::from([("image", image.into()), ("id", 7.into())]), None)?;
//!
//! let message = queue.get(None)?;
//! let image = message.get("image").and_then(Value::as_tensor).unwrap();
//! assert_eq!(image.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), tensorhop::Error>(())
//! ```
//!
//! A [shared](Tensor::shared) tensor travels by reference; any other is copied once, at `put`, and
//! the receiver reads it where it lies. Since another process may write a [`Tensor`], that type
//! copies in and out; a [`Private`] is one that nobody else can reach, and is a plain slice. The
//! `ndarray` feature adds views of it.
//!
//! An error that no call can return, as when giving back memory fails, goes to the `log` crate.
#![deny(unsafe_code)]
#![warn(missing_docs)]
// With loom's atomics only the lock, the signal and transactions are run.
#![cfg_attr(loom, allow(dead_code))]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("tensorhop runs on 64-bit little-endian Linux only");

mod channel;
pub mod cuda;
mod deadline;
mod error;
mod heap;
mod link;
mod message;
#[doc(hidden)]
pub mod raw;
mod report;
mod shm;
mod stats;
mod sync;
mod sys;
mod tensor;
#[cfg(test)]
mod tests;
mod waiting;

pub use channel::api::builder::Builder;
pub use channel::api::latest::Latest;
pub use channel::api::queue::{Queue, QueueBuilder};
pub use channel::api::service::{Service, ServiceBuilder};
pub use channel::api::store::{Store, StoreBuilder};
pub use channel::api::topic::{Subscription, Topic};
pub use channel::bound::Bound;
pub use error::{Error, Result};
pub use message::value::{Frozen, Value};
pub use tensor::dtype::{DType, Element};
pub use tensor::handle::Tensor;
pub use tensor::memory::Device;
pub use tensor::private::Private;
