//! What language bindings are built from. It is not part of the API, and changes without notice.

pub use crate::channel::base::{Channel, ChannelKind, ChannelType};
pub use crate::channel::bound::{Bound, Turn};
pub use crate::channel::latest::Latest;
pub use crate::channel::open::{Naming, Open};
pub use crate::channel::queue::handle::{Queue, QueueOptions};
pub use crate::channel::queue::receiving::Failure;
pub use crate::channel::service::client::{Ending, Pending, WATCH_PERIOD};
pub use crate::channel::service::handle::{Service, ServiceOptions, as_timeout};
pub use crate::channel::service::server::Server;
pub use crate::channel::service::tracker::Tracker;
pub use crate::channel::service::window::Window;
pub use crate::channel::store::handle::{Listing, Store, StoreOptions, Stored};
pub use crate::channel::topic::handle::Topic;
pub use crate::channel::topic::subscription::Subscription;
pub use crate::channel::watch::Watch;
pub use crate::cuda::capture::{Capture, set_all_announced as set_all_captures_announced};
pub use crate::cuda::chunk::is_read_only as is_read_only_on_device;
pub use crate::cuda::exit::{after_send as after_cuda_send, finish as finish_cuda};
pub use crate::cuda::guard::{install as watch_forks, is_initialised as cuda_is_initialised};
pub use crate::cuda::stream::{Stream, is_pinned, pool_allocation_id};
pub use crate::cuda::upkeep::{call_in_loans, during_call as release_dropped};
pub use crate::deadline::{Deadline, MemoryWait, Runtime};
pub use crate::heap::members::exit::mark_exiting;
pub use crate::heap::members::status::{Operation, ShownWait, set_name};
pub use crate::heap::registry::{budget, existing_home, home, home_to_share, inherit};
pub use crate::heap::{Heap, Hold};
pub use crate::link::handoff::{Handoff, claim};
pub use crate::link::names::is_offered_here;
pub use crate::link::ticket::{ChildKeeper, Keeper, Ticket, anchor};
pub use crate::link::ticket_message::{issue, receive, redeem, send, spend};
pub use crate::message::body::{MAX_DEPTH, Reader, Token};
pub use crate::message::frozen::building::Freezer;
pub use crate::message::frozen::reading::{Frozen, Item, StoredKey};
pub use crate::message::open::{Contents, Delivery};
pub use crate::message::seal::Draft;
pub use crate::report::{log_reports, report, reports};
pub use crate::stats::census::{
    ChannelCensus, EndingCensus, HeapCensus, ProcessCensus, ServiceUsers, SubscriberCensus,
    WaitCensus, census,
};
pub use crate::sync::barrier::Barrier;
pub use crate::sync::condition::Condition;
pub use crate::sync::event::Event;
pub use crate::sync::lock::{Acquired, Lock, Released};
pub use crate::sync::semaphore::Semaphore;
pub use crate::sync::storage::Storage;
pub use crate::sync::waiters::WaitSlot;
pub use crate::sys::fork::Guarded;
pub use crate::sys::janitor::Chore;
pub use crate::sys::libraries::loaded as loaded_libraries;
pub use crate::sys::limits::cores;
pub use crate::sys::lock;
pub use crate::sys::openmp::suit_openmp_to_crowding;
pub use crate::sys::pages::discard_before_free;
pub use crate::sys::pipes::{read_without_waiting, spin_until_readable};
pub use crate::sys::threads::has_started_a_thread;
pub use crate::tensor::layout::{Dims, Layout};
pub use crate::tensor::memory::Memory;
pub use crate::tensor::plan::Plan;
pub use crate::tensor::share::{Pinning, copies, empty, lend, pinned_twin, private_views};
pub use crate::tensor::view::{Sources, TypeTag, View};

/// DLPack, in and out.
pub mod dlpack {
    pub use crate::tensor::dlpack::*;
}

/// Signals for the end of a parent.
pub mod parent_death {
    pub use crate::sys::parent_death::*;
}

/// The heap that a hold is in.
pub fn heap_of(hold: &Hold) -> &std::sync::Arc<Heap> {
    hold.heap()
}

/// Shows a wait on the block that `hold` is on.
pub fn show_wait_on(hold: &Hold, operation: Operation) -> ShownWait<std::sync::Arc<Heap>> {
    ShownWait::new(hold.heap().clone(), operation, hold.index())
}

/// Parses any bytes as a ticket and as a message, for fuzzers. Says whether either made sense.
pub fn parse_untrusted(bytes: &[u8]) -> bool {
    crate::link::ticket_message::parse_untrusted(bytes).is_ok()
        | crate::message::parse_untrusted(bytes).is_ok()
}

/// A tensor over all of `memory`, as bytes.
pub fn bytes_of(memory: &std::sync::Arc<Memory>) -> crate::Result<crate::Tensor> {
    let layout = Layout::contiguous(&[memory.size() as i64], 1)?;
    crate::Tensor::new(memory.clone(), 0, crate::DType::U8, layout, TypeTag::default())
}
