//! The processes of a heap.
//!
//! A member has a serial, which is the byte of the file that it keeps locked, and a seat in the
//! header. It locks the byte first, so that it is never taken for dead. Its holds have its serial
//! as their owner, and no serial is used twice, so nothing else has to list them.
//!
//! The child of a process that has closed its descriptors can lock nothing. Its serial says so, and it
//! is watched by the pid in its seat. So is every member, by a process that cannot test the locks.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::layout::{IS_MEMBER, MAX_MEMBERS, Seat};
use crate::heap::state::Heap;
use crate::heap::tables::Tables;
use crate::shm::region::Region;
use crate::shm::txn::Users;
use crate::sys::{self, descriptors, fault_point, liveness};

/// Bits of a seat's state. Its kernels may outlive it for a moment.
pub(super) const USES_CUDA: u64 = 1;
/// Its holds also protect a forked child that could not become a member.
pub(crate) const IMMORTAL: u64 = 2;
/// It has begun a clean exit.
pub(crate) const IS_EXITING: u64 = 4;
/// The state's other bits say when a user of CUDA was first seen dead.
pub(super) const STATE_BITS: u32 = 3;

/// Set in the serial of a member that has no byte locked.
const HAS_NO_LOCK: u32 = 1 << 30;

/// A member's seat and serial: a name that no later member has.
#[derive(Clone, Copy)]
pub(crate) struct MemberId(pub(crate) u64);

/// The member that a fork is about to start.
pub(super) struct Child {
    /// The description that has its lock, if it has one.
    pub(super) description: Option<OwnedFd>,
    pub(super) serial: u32,
    pub(super) seat: usize,
}

/// A member that lives until the last copy of its descriptor is closed, in whichever process.
pub(crate) struct Proxy {
    pub(crate) description: OwnedFd,
    serial: u32,
}

impl Proxy {
    /// What its holds have as their owner.
    pub(crate) fn owner(&self) -> u32 {
        self.serial | IS_MEMBER
    }
}

impl Seat {
    /// 0 if it is vacant.
    pub(crate) fn serial(&self) -> u32 {
        (self.occupant.get() >> 32) as u32
    }

    /// Writes down which process its member is. Only that process may.
    pub(super) fn identify(&self, pid_namespace: u32) {
        self.pid.init(std::process::id());
        self.pid_namespace.init(pid_namespace);
        fault_point();
        // Releases those two to `has_ended`.
        self.identified.0.store(self.serial(), Release);
    }

    /// For the parent of a child that has started by now, or never will. In the second case it gives the
    /// seat a pid that no process can have.
    pub(super) fn end_unless_identified(&self, serial: u32, pid_namespace: u32) {
        if self.serial() == serial && self.identified.0.load(Acquire) != serial {
            self.pid.init(i32::MAX as u32);
            self.pid_namespace.init(pid_namespace);
            self.identified.0.store(serial, Release);
        }
    }

    /// Whether its pid proves to a process of this namespace that the member with `serial` has died. If
    /// the seat passes to another meanwhile, that is so whatever the answer.
    fn has_ended(&self, serial: u32, pid_namespace: u32) -> bool {
        self.identified.0.load(Acquire) == serial
            && pid_namespace != 0
            && self.pid_namespace.get() == pid_namespace
            && liveness::has_ended(self.pid.get())
    }
}

impl Tables {
    /// Whether a member has not been reaped yet.
    pub(crate) fn has_member(&self, id: MemberId) -> bool {
        let seat = self.seats().get((id.0 >> 32) as usize);
        id.0 as u32 != 0 && seat.is_some_and(|seat| seat.serial() == id.0 as u32)
    }
}

impl Users for Heap {
    #[inline]
    fn region(&self) -> &Region {
        self
    }

    #[inline]
    fn serial(&self) -> Result<u32> {
        Self::serial(self)
    }

    fn is_alive(&self, serial: u32) -> bool {
        Self::is_alive(self, serial)
    }
}

impl Heap {
    #[inline]
    pub(crate) fn serial(&self) -> Result<u32> {
        // A child that no fork handler has run for would pass for its parent.
        sys::fork::install();
        match self.serial.load(Relaxed) {
            0 => Err(Error::Gone(format!(
                "this process cannot use what it inherited from tensorhop: it was made by _Fork or \
                 clone, which run no fork handlers, or when the heap had its limit of {MAX_MEMBERS} \
                 processes. Start it with fork or spawn, or end some of the others"
            ))),
            serial => Ok(serial),
        }
    }

    /// What this process's holds have as their owner.
    #[inline]
    pub(crate) fn member(&self) -> u32 {
        self.serial.load(Relaxed) | IS_MEMBER
    }

    pub(crate) fn member_id(&self) -> Result<MemberId> {
        Ok(MemberId((self.seat.load(Relaxed) as u64) << 32 | u64::from(self.serial()?)))
    }

    /// 0 if it is not known.
    pub(super) fn pid_namespace(&self) -> u32 {
        self.own_seat().map_or(0, |seat| seat.pid_namespace.get())
    }

    fn own_seat(&self) -> Option<&Seat> {
        self.seats().get(self.seat.load(Relaxed))
    }

    /// Whether most members cannot have a core at the same time.
    pub(crate) fn is_crowded(&self) -> bool {
        self.header().members.get() as usize > 2 * sys::limits::cores()
    }

    /// Whether all members can run at once, so that one which spins takes no other's turn.
    pub fn has_a_core_each(&self) -> bool {
        let fit = || self.header().members.get() as usize <= sys::limits::cores();
        fit() || {
            // The dead count until they are reaped, which a program that has only pipes never does.
            self.probe_if_due();
            fit()
        }
    }

    /// False only if the member with this serial has been proved dead. It costs a system call.
    pub(crate) fn is_alive(&self, serial: u32) -> bool {
        let by_lock = || {
            (serial & HAS_NO_LOCK == 0)
                .then(|| liveness::is_claimed(self.mapping.file(), serial))?
        };
        serial == self.serial.load(Relaxed)
            || by_lock().unwrap_or_else(|| !self.is_dead_by_seat(serial))
    }

    #[cold]
    fn is_dead_by_seat(&self, serial: u32) -> bool {
        // Acquires the seat of a member whose serial this thread has seen.
        std::sync::atomic::fence(Acquire);
        match self.seats().iter().find(|seat| seat.serial() == serial) {
            Some(seat) => seat.has_ended(serial, self.pid_namespace()),
            // It has been reaped, unless it is still looking for a seat among 4,096 taken ones.
            None => serial & HAS_NO_LOCK != 0 || self.seats().len() < MAX_MEMBERS,
        }
    }

    /// Those that have not been used lately.
    fn fresh_serials(&self) -> impl Iterator<Item = u32> {
        let next = || self.header().last_serial.0.fetch_add(1, Relaxed) % HAS_NO_LOCK;
        std::iter::repeat_with(next).filter(|&serial| serial != 0)
    }

    /// A new description of the file, with a byte locked through it.
    fn claim_serial(&self) -> Result<(OwnedFd, u32)> {
        let description = descriptors::reopen(self.file()?)?;
        let claim = |serial| {
            liveness::claim(description.as_fd(), serial).map(|it| it.then_some(serial)).transpose()
        };
        let serial = self.fresh_serials().find_map(claim).expect("there is always another")?;
        Ok((description, serial))
    }

    /// Gives this process a serial, with which it can take locks.
    pub(in crate::heap) fn take_serial(&self) -> Result<()> {
        let (description, serial) = self.claim_serial()?;
        *self.presence.lock() = Some(liveness::tie_to_address_space(description)?);
        self.serial.store(serial, Relaxed);
        Ok(())
    }

    /// Gives it a seat, without which it must hold nothing: nobody would look for its death.
    pub(in crate::heap) fn take_own_seat(&self, deadline: &Deadline<'_>) -> Result<()> {
        let seat = self.take_seat(self.serial()?, std::process::id(), deadline)?;
        self.header().seats[seat].identify(liveness::pid_namespace());
        self.seat.store(seat, Relaxed);
        Ok(())
    }

    /// Adds a member on behalf of whoever will have its descriptor.
    pub(crate) fn proxy(&self, deadline: &Deadline<'_>) -> Result<Proxy> {
        let (description, serial) = self.claim_serial()?;
        self.take_seat(serial, 0, deadline).map(|_| Proxy { description, serial })
    }

    /// Adds a member for the child of a fork.
    pub(super) fn add_child(&self, deadline: &Deadline<'_>) -> Result<Child> {
        let (description, serial) = match self.claim_serial() {
            Ok((description, serial)) => (Some(description), serial),
            Err(_) => {
                let is_free = |&serial: &u32| self.seats().iter().all(|it| it.serial() != serial);
                let serial = self.fresh_serials().map(|it| it | HAS_NO_LOCK).find(is_free);
                (None, serial.expect("there is always another"))
            }
        };
        Ok(Child {
            description,
            serial,
            seat: self.take_seat(serial, std::process::id(), deadline)?,
        })
    }

    fn take_seat(&self, serial: u32, pid: u32, deadline: &Deadline<'_>) -> Result<usize> {
        let (header, occupant) = (self.header(), u64::from(serial) << 32);
        for has_reaped in [false, true] {
            for (index, seat) in header.seats.iter().enumerate() {
                if index >= header.seats_used.get() as usize {
                    self.populate_under(seat)?;
                    self.populate_under(&header.notices[index])?;
                    header.seats_used.0.fetch_max(index as u32 + 1, AcqRel);
                }
                let take = || seat.occupant.0.compare_exchange(0, occupant, AcqRel, Relaxed);
                if seat.occupant.get() == 0 && take().is_ok() {
                    fault_point();
                    seat.pid.init(pid);
                    header.notices[index].reset();
                    header.members.0.fetch_add(1, Relaxed);
                    return Ok(index);
                }
            }
            if !has_reaped {
                // Freeing passes holds to this process, which may have no seat: the janitor does it.
                self.sweep(&deadline.detach(|| self.probe()), deadline.into())?;
                self.chore.request();
            }
        }
        Err(Error::Invalid(format!(
            "a heap serves at most {MAX_MEMBERS} processes at once: end some of them"
        )))
    }

    pub(super) fn mark(&self, state: u64) {
        if let Some(seat) = self.own_seat().filter(|seat| seat.occupant.get() & state == 0) {
            seat.occupant.0.fetch_or(state, AcqRel);
        }
    }

    /// Notes that this process's kernels may outlive it for a moment.
    pub(crate) fn mark_cuda_user(&self) {
        self.mark(USES_CUDA);
    }

    /// Notes that this process's end is no accident, so what it has taken is to stay taken.
    pub(crate) fn mark_exiting(&self) {
        self.mark(IS_EXITING);
    }
}
