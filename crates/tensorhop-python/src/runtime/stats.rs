//! Figures about heaps, as dicts whose keys are the names that `stats` and `top --json` use.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensorhop::raw::{self, ChannelCensus, EndingCensus, HeapCensus, ProcessCensus, WaitCensus};

use super::cached::intern;
use super::call::Call;

type Record<'py> = Bound<'py, PyDict>;

macro_rules! record {
    ($py:expr; $($key:ident: $value:expr),* $(,)?) => {{
        let record = PyDict::new($py);
        $(record.set_item(intern!($py, stringify!($key)), $value)?;)*
        PyResult::Ok(record)
    }};
}

fn each<'py, T>(
    all: Vec<T>,
    one: impl Fn(T) -> PyResult<Record<'py>>,
) -> PyResult<Vec<Record<'py>>> {
    all.into_iter().map(one).collect()
}

fn heap(py: Python<'_>, heap: HeapCensus) -> PyResult<Record<'_>> {
    let seconds = |millis: u64| millis as f64 / 1000.0;
    let wait = |it: WaitCensus| {
        record!(py; operation: it.operation, target: it.target, seconds: seconds(it.millis),
            holder: it.holder)
    };
    let process = |it: ProcessCensus| {
        record!(py; pid: it.pid, host_bytes: it.held.host, device_bytes: it.held.device,
            waits: each(it.waits, wait)?, name: it.name, has_exited: it.has_exited)
    };
    let ending = |it: EndingCensus| {
        record!(py; pid: it.pid, name: it.name, seconds_ago: seconds(it.millis_ago),
            killed: !it.has_exited)
    };
    let subscriber = |it: raw::SubscriberCensus| {
        record!(py; pid: it.pid, depth: it.depth, bytes: it.bytes, maxsize: it.bound.maxsize,
            maxbytes: it.bound.maxbytes, drops_oldest: it.bound.drop_oldest, dropped: it.dropped)
    };
    let channel = |it: ChannelCensus| {
        let channel = record!(py; id: it.id, kind: it.kind, name: it.name, depth: it.depth,
            maxsize: it.maxsize, puts: it.puts, dropped: it.dropped, host_bytes: it.held.host,
            device_bytes: it.held.device, maxbytes: it.maxbytes,
            subscribers: each(it.subscribers, subscriber)?,
            belongs_to: Some(it.origin).filter(|origin| !origin.is_empty()))?;
        if let Some(raw::ServiceUsers { callers, servers, running }) = it.users {
            let users = record!(py; callers: callers, servers: servers, running: running)?;
            channel.update(users.as_mapping())?;
        }
        Ok(channel)
    };
    record!(py; id: format!("{:016x}", heap.id), budget_bytes: heap.budget,
        committed_bytes: heap.committed, used_bytes: heap.used, device_pool_bytes: heap.device_pool,
        in_transit_host_bytes: heap.in_transit.host, in_transit_device_bytes: heap.in_transit.device,
        processes: each(heap.processes, process)?, channels: each(heap.channels, channel)?,
        ended: each(heap.ended, ending)?, table_bytes: heap.tables)
}

/// This process's heaps, or all of this user's on the machine.
#[pyfunction]
pub fn census(py: Python<'_>, whole_machine: bool) -> PyResult<Vec<Record<'_>>> {
    let heaps = if whole_machine {
        py.detach(HeapCensus::of_machine)
    } else {
        raw::census(&Call::new(py).deadline())
    };
    each(heaps, |it| heap(py, it))
}

/// The budget that a new heap would get.
#[pyfunction]
pub fn budget(py: Python<'_>) -> PyResult<u64> {
    Call::new(py).check(raw::budget())
}
