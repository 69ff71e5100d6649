//! This process's [mailboxes](super::mailbox), and the thread that answers each.
//!
//! A borrower has one so that a lender can get memory back at once, and a lender of pages so that a
//! borrower can get their descriptors. Parking those would need no thread, but a model has thousands,
//! and parked descriptors count against the open-file limit of all the user's programs.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use rustix::net::{self, RecvFlags, Shutdown};
use zerocopy::IntoBytes;

use super::mailbox::{self, MAILBOX, Question};
use super::{borrowing, device, loan, release};
use crate::deadline::Deadline;
use crate::error::{During, Result};
use crate::heap::layout::BlockId;
use crate::heap::{Heap, Hold, registry};
use crate::report::OrReport;
use crate::sys::{self, descriptors, fork::PerProcess, kept::Kept};

/// A mailbox keeps its heap mapped, so one in a heap that the program has left goes after this long.
const IDLE_MS: u64 = 10_000;

struct Listener {
    hold: Hold,
    socket: Arc<Kept>,
    used_at: u64,
}

static LISTENERS: PerProcess<Mutex<Vec<Listener>>> = PerProcess::new();

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.socket.get().map(|socket| net::shutdown(socket, Shutdown::Both));
    }
}

/// This process's mailbox in `heap`. The first call makes it.
pub(crate) fn listen(heap: &Arc<Heap>, deadline: &Deadline<'_>) -> Result<BlockId> {
    let find = |listeners: &mut Vec<Listener>| {
        let listener = listeners.iter_mut().find(|it| Arc::ptr_eq(it.hold.heap(), heap))?;
        listener.used_at = sys::millis();
        Some(listener.hold.id())
    };
    if let Some(known) = find(&mut sys::lock(LISTENERS.get())) {
        return Ok(known);
    }
    let ((ours, theirs), hold) = (mailbox::socket_pair()?, heap.allocate_bare(MAILBOX, deadline)?);
    heap.park(hold.id(), &[theirs.as_fd()], deadline)?;
    let fresh = Listener { hold, socket: Arc::new(Kept::new(ours)?), used_at: sys::millis() };
    let (heap, socket, id) = (heap.clone(), fresh.socket.clone(), fresh.hold.id());
    sys::threads::spawn("tensorhop-loans", move || serve(&heap, &socket))
        .during("start the thread that answers for CUDA loans")?;
    // Another thread may have been quicker. `fresh` is then dropped outside the lock.
    let mut listeners = sys::lock(LISTENERS.get());
    if let Some(known) = find(&mut listeners) {
        return Ok(known);
    }
    listeners.push(fresh);
    Ok(id)
}

fn serve(heap: &Heap, socket: &Kept) {
    loop {
        // The program may close the descriptor during the wait.
        let Ok(socket) = socket.get().map(|it| mailbox::await_record(it, None)).and(socket.get())
        else {
            return;
        };
        let mut question = Question::default();
        let peeked = descriptors::peek(socket, question.as_mut_bytes());
        if net::recv(socket, &mut [0; 1], RecvFlags::DONTWAIT).is_ok_and(|(len, _)| len == 0) {
            return;
        }
        if let Some(reply_to) = peeked.ok().and_then(|(_, mut fds)| fds.pop()) {
            answer(heap, question, reply_to.as_fd()).or_report("a CUDA loan could not be served");
        }
    }
}

fn answer(heap: &Heap, question: Question, reply_to: BorrowedFd<'_>) -> Result<()> {
    let Some(_running) = release::unless_exiting() else { return Ok(()) };
    device::relax_capture_mode();
    let pages = match question.pages_wanted() {
        Some((id, offset)) => loan::export_pages(heap, id, offset)?,
        None => {
            release::give_back_loans(heap);
            Vec::new()
        }
    };
    mailbox::reply(reply_to, &pages)
}

/// Closes those in heaps where this process no longer lends or borrows. Says whether any is yet to go.
pub(super) fn shed() -> bool {
    let is_needed = |heap: &Arc<Heap>| registry::is_home(heap) || loan::has_lent_in(heap);
    let mut listeners = sys::lock(LISTENERS.get());
    let is_unused = |it: &mut Listener| {
        let heap = it.hold.heap();
        sys::millis() > it.used_at + IDLE_MS && !is_needed(heap) && !borrowing::has_any_in(heap)
    };
    let shed = Vec::from_iter(listeners.extract_if(.., is_unused));
    let any_left = listeners.iter().any(|it| !is_needed(it.hold.heap()));
    drop(listeners);
    drop(shed);
    any_left
}
