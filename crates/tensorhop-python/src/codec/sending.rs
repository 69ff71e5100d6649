//! Sending an object.

use pyo3::prelude::*;
use tensorhop::Device;
use tensorhop::raw::{self, Deadline, Draft};

use super::encode::Encoded;
use crate::arrays::policy::SendPolicy;
use crate::runtime::cached::intern;
use crate::runtime::call::{Call, hooks};
use crate::runtime::meter::Side;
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
    let (mut timeout, waited) = (call.timeout, call.waited_nanos.get());
    let mut stopwatch = call.meter.map(Side::begin_message);
    loop {
        let encoded = encode()?;
        let uses_cuda = encoded.views.iter().any(|view| view.device != Device::Cpu);
        if uses_cuda {
            hooks(call.py)?.call_method0(intern!(call.py, "before_cuda_send"))?;
        }
        let Encoded { views, owners, body, torch, .. } = &encoded;
        if let Some(stopwatch) = &mut stopwatch {
            let tensors: u64 = views.iter().map(|view| view.layout.bytes()).sum();
            stopwatch.set_size(tensors + body.len() as u64);
        }
        let guard = Guard::new(call, views, owners, torch.exchange);
        let outcome = guard.run(&mut timeout, |sources, deadline| {
            deliver(&Draft { views, body, sources }, deadline)
        });
        if let Some(delivered) = outcome? {
            if !views.is_empty() {
                raw::suit_openmp_to_crowding();
            }
            if uses_cuda {
                raw::after_cuda_send(&call.deadline());
            }
            if let Some(stopwatch) = stopwatch {
                stopwatch.stop(call.waited_nanos.get() - waited);
            }
            return Ok(delivered);
        }
    }
}
