//! Living beside the interpreter: the GIL, signals, errors, cached objects and logging.

pub mod audit;
pub mod batches;
pub mod cached;
pub mod call;
pub mod daemons;
pub mod deferred;
pub mod logging;
pub mod meter;
pub mod parent_death;
pub mod signals;
pub mod stats;
pub mod templates;
