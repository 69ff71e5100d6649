//! Waking an event loop in another process.
//!
//! A heap has a few eventfds, made and parked when first needed, and a listener has the one that its
//! process's seat gives it. So their number grows with neither channels nor processes. Nobody ever reads
//! one: each listener has an edge-triggered epoll on it, so none can use up another's wake-up.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{EventfdFlags, epoll, eventfd};

use super::parking::lasting_id;
use super::socket_pair::OVERFLOW_PAIRS;
use crate::deadline::Deadline;
use crate::error::{During, Error, Result};
use crate::heap::state::{DOORBELLS, Heap};
use crate::report::OrReport;
use crate::sys::kept::Kept;

pub(crate) fn new_eventfd() -> Result<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).during("create an eventfd")
}

pub(crate) fn make_readable(eventfd: &Kept) -> Result<()> {
    rustix::io::write(eventfd.get()?, &1u64.to_ne_bytes()).map(drop).during("write to an eventfd")
}

/// Makes a listener's epoll unreadable again.
pub(crate) fn take_ring(epoll: &Kept) {
    let mut events = [std::mem::MaybeUninit::uninit()];
    let _ = epoll.get().map(|fd| epoll::wait(fd, &mut events, Some(&Default::default())).map(drop));
}

impl Heap {
    fn doorbell(&self, number: u32, deadline: &Deadline<'_>) -> Result<Arc<Kept>> {
        if let Some(known) = self.doorbells.lock()[number as usize].clone() {
            return Ok(known);
        }
        let parked =
            self.fetch_or_park(lasting_id(OVERFLOW_PAIRS + number), vec![new_eventfd()?], deadline);
        let fd = parked?.pop().ok_or(Error::Corrupt("a parked descriptor is missing"))?;
        let kept = Arc::new(Kept::marked(fd)?);
        Ok(self.doorbells.lock()[number as usize].get_or_insert(kept).clone())
    }

    /// An epoll that becomes readable when this process's doorbell rings, and that doorbell's bit.
    /// Listeners of one process with a different `topic` seldom wake each other.
    pub(crate) fn listen(&self, topic: u32, deadline: &Deadline<'_>) -> Result<(Kept, u32)> {
        let number = ((self.seat.load(Relaxed) + topic as usize) % DOORBELLS) as u32;
        let doorbell = self.doorbell(number, deadline)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).during("create an epoll")?;
        let edges = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&epoll, doorbell.get()?, epoll::EventData::new_u64(0), edges)
            .during("watch a channel")?;
        Ok((Kept::marked(epoll)?, 1 << number))
    }

    /// Rings the doorbells whose bits are set. A listener that misses one looks again on its timer.
    pub(crate) fn ring(&self, bits: u32) {
        for number in (0..u32::BITS).filter(|number| bits >> number & 1 == 1) {
            self.doorbell(number, &Deadline::immediate())
                .and_then(|doorbell| make_readable(&doorbell))
                .or_report("an event loop that awaits a channel is woken late");
        }
    }
}
