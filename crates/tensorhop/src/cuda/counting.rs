//! Counting devices without initialising CUDA, which would make the process unsafe to fork.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::time::Duration;

use super::device::{gpus, known_count};
use super::driver::{self, call};
use super::{guard, nvml};
use crate::sys::fork::Guarded;
use crate::sys::probe_child;

/// Without persistence mode, the driver takes seconds to start each GPU.
const LONGEST_INIT: Duration = Duration::from_secs(60);

/// A child's answer, and the value of `CUDA_VISIBLE_DEVICES` that it was for.
static ANSWER: Guarded<Option<(Option<OsString>, u8)>> = Guarded::new(None);

/// Where NVML cannot tell, or is missing as in a container without the `utility` capability, a child
/// asks the driver.
fn count_in_a_child() -> Option<u8> {
    let selection = std::env::var_os("CUDA_VISIBLE_DEVICES");
    if let Some((_, count)) = ANSWER.lock().as_ref().filter(|known| known.0 == selection) {
        return Some(*count);
    }
    driver::driver().ok()?;
    let ask = || {
        let mut count = 0;
        // SAFETY: the driver writes one integer.
        let _ = unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) };
        count as u8
    };
    let count = probe_child::in_a_child(ask, LONGEST_INIT)?;
    *ANSWER.lock() = Some((selection, count));
    Some(count)
}

/// The number of visible CUDA devices; 0 without a driver. It does not initialise CUDA, so the
/// process stays safe to fork.
pub fn device_count() -> usize {
    match known_count() {
        Some(count) => count,
        None if guard::is_usable() => gpus().map_or(0, <[_]>::len),
        None => nvml::device_count()
            .or_else(guard::inherited_count)
            .or_else(|| count_in_a_child().map(usize::from))
            .unwrap_or(0),
    }
}
