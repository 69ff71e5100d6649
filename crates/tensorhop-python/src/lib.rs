//! `tensorhop._native`: converts Python's objects and calls the library. It imports no framework;
//! the package's adapters hand it what it needs of each.

mod arrays;
mod channel;
mod codec;
mod runtime;
mod sync;
mod torch;
mod transport;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;
    use tensorhop::raw;

    use crate::runtime::call::Call;
    #[pymodule_export]
    use crate::{
        arrays::array::{Array, View},
        arrays::ndarray::Buffers,
        arrays::policy::{ByValue, SendPolicy},
        channel::base::{Channel, Figures, Keeper, Watch},
        channel::event::Event,
        channel::freezer::Freezer,
        channel::frozen::{FrozenDict, FrozenList},
        channel::latest::Latest,
        channel::queue::{Queue, Tries},
        channel::receiver::Receiver,
        channel::service::{handle::Service, pending::Pending, server::Server, tracker::Tracker},
        channel::status::{Operation, Wait, set_name},
        channel::store::Store,
        channel::topic::{Subscription, Topic},
        codec::frameworks::is_plain,
        codec::graph::Graph,
        codec::pieces::HeapPickle,
        codec::reducer_filter::{InspectLevel, ReducerFilter},
        codec::segments::Segments,
        codec::sharing::{
            Placement, address_of, adopt, copies, empty, is_shared, is_shared_buffer,
            is_shared_range, lend, pinned_twin, plan_copy, private_views,
        },
        codec::usual::{forget_usual_entries, pickles_as_usual},
        runtime::audit::set_audit_hook,
        runtime::batches::{forget_epochs, time_epoch, timed_next},
        runtime::call::install,
        runtime::logging::reports,
        runtime::meter::{Meter, start_metering},
        runtime::parent_death::{ParentPipe, change_parent_death_signal, parent_has_ended},
        runtime::signals::is_interruption,
        runtime::stats::{budget, census},
        runtime::templates::{
            digests, environment, exit_to_mark, finalize, fork_orphan, mark_exit_handlers,
            rehearse_fork, set_subreaper, shared_libraries, thread_policies,
        },
        sync::primitives::{Barrier, Condition, Storage, WaitSlot},
        sync::semlock::{SemLock, mark_exiting},
        torch::cuda::{
            Capture, call_in_loans, is_read_only_on_device, pool_allocation_id, release_dropped,
            set_all_captures_announced,
        },
        torch::exchange::Exchange,
        torch::reading::{forget_readers, keep_for_readers},
        torch::storage::swap_memory,
        transport::pipes::{read_message, socket_pair, write_bytes, write_pickle, write_small},
        transport::small::load_small,
        transport::tickets::{
            Anchor, ChildKeeper, Heap, has_heap, home, inherit, receive, send, send_pickle, spend,
        },
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        raw::watch_forks();
        crate::runtime::cached::fill_pyo3s_own(module)?;
        crate::runtime::logging::install();
        crate::sync::semlock::add_direct_methods(module.py())?;
        module.add("WATCH_PERIOD", raw::WATCH_PERIOD.as_secs_f64())?;
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }

    /// Those that this process may use, within its cgroup's quota.
    #[pyfunction]
    fn cores() -> usize {
        raw::cores()
    }

    /// For a fork handler: Python code would cost each fork a copy of every page that it touches.
    #[pyfunction]
    fn call_if_own_threads(function: &Bound<'_, PyAny>) -> PyResult<()> {
        raw::has_started_a_thread().then(|| function.call0()).transpose().map(drop)
    }

    #[pyfunction]
    fn device_count(py: Python<'_>) -> usize {
        py.detach(tensorhop::cuda::device_count)
    }

    #[pyfunction]
    fn current_device(py: Python<'_>) -> PyResult<u32> {
        Call::new(py).check(py.detach(tensorhop::cuda::current_device))
    }

    #[pyfunction]
    fn set_device(py: Python<'_>, index: u32) -> PyResult<()> {
        Call::new(py).check(py.detach(|| tensorhop::cuda::set_device(index)))
    }

    #[pyfunction]
    fn cuda_is_initialised() -> bool {
        raw::cuda_is_initialised()
    }

    #[pyfunction]
    fn finish_cuda(py: Python<'_>) -> PyResult<()> {
        Call::new(py).check(py.detach(raw::finish_cuda))
    }
}
