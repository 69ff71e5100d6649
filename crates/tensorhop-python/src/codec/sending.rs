//! Sending an object.

use pyo3::prelude::*;
use tensorhop::Device;
use tensorhop::raw::{self, Deadline, Draft};

use super::encode::Encoded;
use crate::arrays::policy::SendPolicy;
use crate::runtime::cached::intern;
use crate::runtime::call::{Call, hooks};
use crate::torch::guard::Guard;

/// Calls `deliver` with a draft of `object`, whose sources keep its views readable. Nothing that can
/// fail comes after the delivery.
#[inline]
pub fn send<'py, T>(
    call: &Call<'py>,
    object: &Bound<'py, PyAny>,
    policy: SendPolicy,
    deliver: impl Fn(&Draft<'_>, &Deadline<'_>) -> tensorhop::Result<T>,
) -> PyResult<T> {
    send_encoded(call, || Encoded::new(call, object, policy), deliver)
}

/// The same for what `encode` gives. That is called again if a tensor has moved meanwhile.
#[inline]
pub fn send_encoded<'py, T>(
    call: &Call<'py>,
    encode: impl Fn() -> PyResult<Encoded<'py>>,
    deliver: impl Fn(&Draft<'_>, &Deadline<'_>) -> tensorhop::Result<T>,
) -> PyResult<T> {
    let mut timeout = call.timeout;
    loop {
        let encoded = encode()?;
        let uses_cuda = encoded.views.iter().any(|view| view.device != Device::Cpu);
        if uses_cuda {
            hooks(call.py)?.call_method0(intern!(call.py, "before_cuda_send"))?;
        }
        let Encoded { views, owners, body, torch, .. } = &encoded;
        let guard = Guard::new(call, views, owners, torch.exchange);
        let outcome = guard.run(&mut timeout, |sources, deadline| {
            deliver(&Draft { views, body, sources }, deadline)
        });
        if let Some(delivered) = outcome? {
            if uses_cuda {
                raw::after_cuda_send(&call.deadline());
            }
            return Ok(delivered);
        }
    }
}
