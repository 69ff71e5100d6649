//! Names, which join programs that are not each other's children.
//!
//! A name is a listening socket. A thread of its holder answers each connection with the heap's
//! descriptors and the block's id, and reads nothing, so a silent client costs it nothing. Both ends
//! check that the other is the same user.
//!
//! The answer for a *lasting* name also has the listening socket itself, on which the client then
//! answers too. So the kernel keeps that name for as long as any of them lives.

use std::io::ErrorKind;
use std::mem::take;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, Shutdown, SocketFlags, SocketType};

use super::address::{Address, Name};
use crate::deadline::{Deadline, SLICE};
use crate::error::{During, Error, Result};
use crate::heap::Heap;
use crate::heap::layout::BlockId;
use crate::report::OrReport;
use crate::sys::fork::{self, Gate, Guarded};
use crate::sys::socket::{Socket, await_any};
use crate::sys::{self, descriptors};

/// How long a connected client waits for its answer, even if its timeout has passed.
const GRACE: Duration = Duration::from_millis(500);

/// The name of each [`Offer`], and the fork generation that it is of.
static OFFERED: Guarded<Vec<(u32, String)>> = Guarded::new(Vec::new());

/// Whether this very process answers to a name.
pub fn is_offered_here(name: &str) -> bool {
    OFFERED.lock().contains(&(fork::generation(), name.into()))
}

/// A name that this process answers to, until this is dropped.
pub(crate) struct Offer {
    /// Shutting it down ends the thread. The listener would not do: others may answer on it too, and
    /// gVisor shuts down only a connected socket.
    alarm: Socket,
    name: String,
    address: Address,
    /// Of the socket file, if that is this process's alone.
    inode: Option<u64>,
    is_lasting: bool,
    /// Disconnects when the thread has ended.
    ended: Mutex<mpsc::Receiver<()>>,
}

/// What a name stands for.
pub(crate) struct Answer {
    pub(crate) heap: Arc<Heap>,
    pub(crate) block: BlockId,
    /// For a lasting name.
    listener: Option<Socket>,
    name: String,
    address: Address,
}

/// A client that gets no answer tries again.
fn answer_one(
    listener: &Socket,
    is_lasting: bool,
    heap: &Weak<Heap>,
    block: BlockId,
) -> Result<()> {
    let gate = Gate::enter();
    let accepted = net::accept_with(listener, SocketFlags::CLOEXEC);
    let accepted = accepted.and_then(|client| Socket::adopt(client, &gate).or(Err(Errno::MFILE)));
    drop(gate);
    match (accepted, heap.upgrade()) {
        (Ok(client), Some(heap)) if client.has_peer_of_same_user() => {
            let mut fds = Vec::from(heap.descriptors()?);
            fds.extend(is_lasting.then(|| listener.as_fd()));
            match descriptors::send(client.as_fd(), &block.0.to_ne_bytes(), &fds) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                other => other.during("send the heap's descriptors")?,
            }
        }
        (Err(Errno::MFILE | Errno::NFILE), _) => std::thread::sleep(SLICE),
        _ => {}
    }
    Ok(())
}

impl Offer {
    pub(crate) fn new(
        name: &Name<'_>,
        is_lasting: bool,
        (heap, block): (&Arc<Heap>, BlockId),
        deadline: &Deadline<'_>,
    ) -> Result<Self> {
        let missing =
            || Error::Invalid(format!("the folder of {:?} does not exist: create it", name.text()));
        let (address, listener) =
            (name.address()?.ok_or_else(missing)?, Socket::new(SocketType::SEQPACKET)?);
        if !address.listen(&listener, deadline)? {
            return Err(Error::NameInUse(name.text()));
        }
        Self::start(name.text(), address, listener, is_lasting, (heap, block))
    }

    fn start(
        name: String,
        address: Address,
        listener: Socket,
        is_lasting: bool,
        (heap, block): (&Arc<Heap>, BlockId),
    ) -> Result<Self> {
        let ((alarm, bell), heap) = (Socket::pair()?, Arc::downgrade(heap));
        let ((running, ended), inode) = (mpsc::channel(), address.inode().filter(|_| !is_lasting));
        OFFERED.lock().push((fork::generation(), name.clone()));
        let offer = Self { alarm, name, address, inode, is_lasting, ended: ended.into() };
        let serve = move || {
            while !await_any([&listener, &bell], None) {
                answer_one(&listener, is_lasting, &heap, block).or_report(
                    "another program asked for one of this process's names, and got no answer",
                );
            }
            if !is_lasting && listener.is_open() {
                // A child that is about to `exec` may still have it.
                let _ = net::shutdown(&listener, Shutdown::Both);
            }
            drop((listener, bell, running));
        };
        sys::threads::spawn("tensorhop-name", serve)
            .during("start the thread that serves a name")?;
        Ok(offer)
    }

    /// It is not in a forked child.
    pub(crate) fn is_lasting(&self) -> bool {
        self.is_lasting && !self.alarm.is_of_parent()
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        if self.alarm.is_of_parent() {
            return;
        }
        let (mut offered, own) = (OFFERED.lock(), (fork::generation(), take(&mut self.name)));
        offered.iter().position(|other| *other == own).map(|place| offered.swap_remove(place));
        drop(offered);
        self.inode.inspect(|&inode| self.address.remove(inode));
        if self.alarm.is_open() && net::shutdown(&self.alarm, Shutdown::Both).is_ok() {
            let _ = sys::lock(&self.ended).recv_timeout(4 * GRACE);
        }
        if self.is_lasting {
            // Of holders that leave together, the one that looks last finds nobody listening.
            let _ = self.address.remove_if_dead(&Deadline::after(Some(GRACE)));
        }
    }
}

impl Answer {
    /// Has this process answer too, if the name is a lasting one. The block must be held.
    pub(crate) fn pass_on(self) -> Result<Option<Offer>> {
        let target = (&self.heap, self.block);
        let start = |listener| Offer::start(self.name, self.address, listener, true, target);
        self.listener.map(start).transpose()
    }
}

/// Asks a name once. `None` if nobody answers.
pub(crate) fn ask(name: &Name<'_>, deadline: &Deadline<'_>) -> Result<Option<Answer>> {
    let (Some(address), client) = (name.address()?, Socket::new(SocketType::SEQPACKET)?) else {
        return Ok(None);
    };
    match net::connect(&client, &address.socket) {
        Err(Errno::CONNREFUSED | Errno::NOENT | Errno::AGAIN) => return Ok(None),
        other => other.during("connect to a name, which must belong to the same user")?,
    }
    if !client.has_peer_of_same_user() {
        return Err(Error::Invalid(format!(
            "the name {:?} belongs to another user: run both programs as the same one",
            name.text()
        )));
    }
    let (began, mut block) = (Instant::now(), [0; 8]);
    loop {
        let gate = Gate::enter();
        match descriptors::peek(client.as_fd(), &mut block) {
            Ok((0, _)) => return Ok(None),
            Ok((_, mut fds)) => {
                let listener =
                    (fds.len() > 3).then(|| Socket::adopt(fds.remove(3), &gate)).transpose()?;
                drop((gate, client));
                let block = BlockId(u64::from_ne_bytes(block));
                return Ok(Some(Answer {
                    heap: Heap::join(fds, deadline)?,
                    block,
                    listener,
                    name: name.text(),
                    address,
                }));
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => drop(gate),
            Err(error) if error.kind() == ErrorKind::ConnectionReset => return Ok(None),
            Err(error) => return Err(error).during("receive a heap"),
        }
        // The holder that took the connection may have been stopped, and another could answer.
        let is_worth_another_try = matches!(name, Name::User(_)) && began.elapsed() > 4 * GRACE;
        let slice = deadline.slice().or(GRACE.checked_sub(began.elapsed()));
        let Some(slice) = slice.filter(|_| !is_worth_another_try) else { return Ok(None) };
        deadline.pause(|| await_any([&client], Some(slice)))?;
    }
}
