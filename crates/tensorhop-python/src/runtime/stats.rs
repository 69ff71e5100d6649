//! Figures about heaps, as plain tuples that `tensorhop._stats` and `top` give names to.

use pyo3::prelude::*;
use tensorhop::raw::{self, ChannelCensus, EndingCensus, HeapCensus, ProcessCensus, WaitCensus};

use super::call::Call;

type Wait = (&'static str, u32, u64, Option<u32>);
type Process = (u32, u64, u64, Vec<Wait>, String, bool);
type Channel = (
    u32,
    &'static str,
    Option<String>,
    u32,
    u32,
    u64,
    u64,
    u64,
    u64,
    u64,
    String,
    Option<[u64; 3]>,
);
type Ending = (u32, String, u64, bool);
type Heap = ([u64; 7], Vec<Process>, Vec<Channel>, Vec<Ending>, u64);

fn heap(heap: HeapCensus) -> Heap {
    let wait = |w: WaitCensus| (w.operation, w.target, w.millis, w.holder);
    let process = |p: ProcessCensus| {
        let waits = p.waits.into_iter().map(wait).collect();
        (p.pid, p.held.host, p.held.device, waits, p.name, p.has_exited)
    };
    let ending = |e: EndingCensus| (e.pid, e.name, e.millis_ago, e.has_exited);
    let channel = |c: ChannelCensus| {
        (
            c.id,
            c.kind,
            c.name,
            c.depth,
            c.maxsize,
            c.puts,
            c.dropped,
            c.held.host,
            c.held.device,
            c.maxbytes,
            c.origin,
            c.attendance,
        )
    };
    (
        [
            heap.id,
            heap.budget,
            heap.committed,
            heap.used,
            heap.device_pool,
            heap.in_transit.host,
            heap.in_transit.device,
        ],
        heap.processes.into_iter().map(process).collect(),
        heap.channels.into_iter().map(channel).collect(),
        heap.ended.into_iter().map(ending).collect(),
        heap.tables,
    )
}

/// This process's heaps, or all of this user's on the machine.
#[pyfunction]
pub fn census(py: Python<'_>, whole_machine: bool) -> Vec<Heap> {
    let heaps = if whole_machine {
        py.detach(HeapCensus::of_machine)
    } else {
        raw::census(&Call::new(py).deadline())
    };
    heaps.into_iter().map(heap).collect()
}

/// The budget that a new heap would get.
#[pyfunction]
pub fn budget(py: Python<'_>) -> PyResult<u64> {
    Call::new(py).check(raw::budget())
}
