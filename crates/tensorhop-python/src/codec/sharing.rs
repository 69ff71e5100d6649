//! Making shared tensors, and recognising them.

use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorhop::raw::{self, Memory, Pinning, Plan};
use tensorhop::{DType, Device};

use super::frameworks;
use crate::arrays::array::{Described, View, describe_bytes};
use crate::arrays::policy::SendPolicy;
use crate::arrays::type_tags;
use crate::runtime::call::Call;
use crate::torch::exchange::Exchange;
use crate::torch::guard::Guard;
use crate::torch::reading::Reading;

/// A shared tensor of the framework with this number. `device` is a CUDA index, or -1.
/// `pinning` is 0 for none, 1 for its receivers only, 2 for here too, and 3 for `pinned_twin`.
#[pyfunction]
pub fn empty<'py>(
    py: Python<'py>,
    shape: Vec<i64>,
    dtype: (u8, u8, u16),
    device: i64,
    pinning: u8,
    framework: u8,
) -> PyResult<Bound<'py, PyAny>> {
    let (call, device) = (Call::new(py), u32::try_from(device).map_or(Device::Cpu, Device::Cuda));
    let pinning = [Pinning::No, Pinning::ByReceiver, Pinning::Now, Pinning::OnRequest]
        [usize::from(pinning.min(3))];
    let tensor = call.run(|deadline| {
        raw::empty(
            &shape,
            DType::from_dlpack(dtype.0, dtype.1, dtype.2)?,
            device,
            pinning,
            deadline,
        )
    })?;
    frameworks::build(&call, tensor, framework)
}

/// Describes a `View`, or a tensor that a message takes as it is.
fn describe<'py>(object: &Bound<'py, PyAny>) -> PyResult<Described<'py>> {
    if let Ok(view) = object.cast::<View>() {
        return Ok((view.get().view.clone(), view.get().owner.bind(object.py()).clone()));
    }
    let described =
        frameworks::reader(object)?.map(|reader| reader.describe(object)).transpose()?;
    described.flatten().ok_or_else(|| {
        PyTypeError::new_err(format!(
            "this {} cannot be shared: give it a plain dtype and layout",
            object.get_type()
        ))
    })
}

/// Shared copies of tensors, each of its original's framework, and pinned if that is. With `pinned`,
/// their receivers pin them. CUDA copies are complete for every stream when this returns.
///
/// Views whose owner is a torch storage need the `exchange`. The result is then empty if other code
/// has moved or resized one meanwhile.
#[pyfunction]
#[pyo3(signature = (tensors, *, pinned = false, timeout = None, exchange = None))]
pub fn copies<'py>(
    py: Python<'py>,
    tensors: Vec<Bound<'py, PyAny>>,
    pinned: bool,
    timeout: Option<f64>,
    exchange: Option<&Bound<'py, Exchange>>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let call = Call::timed(py, true, timeout)?;
    let (views, owners): (Vec<_>, Vec<_>) =
        tensors.iter().map(describe).collect::<PyResult<_>>()?;
    let pinning = |address| match (pinned, raw::is_pinned(address)) {
        (false, false) => Pinning::No,
        (false, true) => Pinning::WhereInUse,
        (true, false) => Pinning::ByReceiver,
        (true, true) => Pinning::Now,
    };
    let guard = Guard::new(&call, &views, &owners, exchange.map(Bound::get));
    guard
        .copy_to_shared(pinning)?
        .into_iter()
        .zip(&views)
        .map(|(copy, view)| frameworks::build(&call, copy, view.type_tag.framework))
        .collect()
}

/// See `raw::private_views`.
#[pyfunction]
pub fn private_views<'py>(
    py: Python<'py>,
    tensors: Vec<Bound<'py, PyAny>>,
    has_other_readers: bool,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let call = Call::new(py);
    let (views, _owners): (Vec<_>, Vec<_>) =
        tensors.iter().map(describe).collect::<PyResult<_>>()?;
    let private = call.run(|deadline| raw::private_views(&views, has_other_readers, deadline))?;
    let build =
        |(tensor, view): (_, &raw::View)| frameworks::build(&call, tensor, view.type_tag.framework);
    private.into_iter().zip(&views).map(build).collect()
}

/// Where a tensor lies after a copy.
#[pyclass(frozen, get_all, module = "tensorhop._native")]
pub struct Placement {
    /// The tensor's index among those that were planned.
    index: usize,
    /// Of its first element within its span, in bytes.
    offset: u64,
    /// In bytes.
    strides: Vec<i64>,
}

/// How a message would copy `tensors`: the size of each span, with the tensors that lie in it. Those
/// without elements lie in none.
#[pyfunction]
pub fn plan_copy(tensors: Vec<Bound<'_, PyAny>>) -> PyResult<Vec<(u64, Vec<Placement>)>> {
    let views = tensors.iter().map(|it| Ok(describe(it)?.0)).collect::<PyResult<Vec<_>>>()?;
    let mut chosen: Vec<_> = (0..views.len()).filter(|&i| !views[i].layout.is_empty()).collect();
    let plan = Plan::new(&views, &mut chosen);
    let mut spans: Vec<_> = plan.spans.iter().map(|span| (span.size, Vec::new())).collect();
    for placed in &plan.placements {
        let item = views[placed.view].dtype.size() as i64;
        let strides = plan.layout(placed, &views).strides().iter();
        let strides = strides.map(|stride| stride.wrapping_mul(item)).collect();
        spans[placed.span].1.push(Placement { index: placed.view, offset: placed.offset, strides });
    }
    Ok(spans)
}

/// A shared tensor on the same CUDA memory, which keeps the original. `None` if the memory's
/// allocator does not allow that.
#[pyfunction]
pub fn lend<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (call, (view, owner)) = (Call::new(tensor.py()), describe(tensor)?);
    if view.device == Device::Cpu || view.layout.is_empty() {
        return Ok(None);
    }
    let owner = Box::new(Reading::new([&owner]));
    // SAFETY: the owner keeps the view valid.
    let lent = call.run(|deadline| unsafe { raw::lend(&view, owner, deadline) })?;
    lent.map(|lent| frameworks::build(&call, lent, view.type_tag.framework)).transpose()
}

/// Whether a tensor travels by reference under `policy`. One without elements has nothing to copy.
#[pyfunction]
pub fn is_shared(tensor: &Bound<'_, PyAny>, policy: SendPolicy) -> PyResult<bool> {
    let (view, _owner) = describe(tensor)?;
    Ok(view.layout.is_empty() || goes_by_reference(&view, policy))
}

/// Whether the bytes of a buffer travel by reference under `policy`.
#[pyfunction]
pub fn is_shared_buffer(buffer: &Bound<'_, PyAny>, policy: SendPolicy) -> PyResult<bool> {
    describe_bytes(buffer).map(|(view, _owner)| goes_by_reference(&view, policy))
}

fn goes_by_reference(view: &raw::View, policy: SendPolicy) -> bool {
    let counts = |memory: Arc<Memory>| {
        !policy.shares_only_on_request || type_tags::was_built_shared(view, &memory)
    };
    view.shared_memory().is_some_and(counts)
}

/// Whether a tensor needs no sharing, because it lies in shared memory or has no elements. From now
/// on it travels by reference in the drop-in too.
#[pyfunction]
pub fn adopt(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    let (view, _owner) = describe(tensor)?;
    let memory = view.shared_memory();
    memory.iter().for_each(|memory| type_tags::note_built(memory, view.type_tag.framework));
    Ok(view.layout.is_empty() || memory.is_some())
}

/// The address of a tensor's first element.
#[pyfunction]
pub fn address_of(tensor: &Bound<'_, PyAny>) -> PyResult<usize> {
    describe(tensor).map(|(view, _owner)| view.address)
}

/// Whether all of these bytes are in one shared tensor's memory.
#[pyfunction]
pub fn is_shared_range(address: usize, size: usize) -> bool {
    Memory::containing(address..address.saturating_add(size)).is_some()
}

/// See `raw::pinned_twin`.
#[pyfunction]
pub fn pinned_twin<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (call, (view, _owner)) = (Call::new(tensor.py()), describe(tensor)?);
    let twin = call.run(|deadline| raw::pinned_twin(&view, deadline))?;
    twin.map(|twin| frameworks::build(&call, twin, view.type_tag.framework)).transpose()
}
