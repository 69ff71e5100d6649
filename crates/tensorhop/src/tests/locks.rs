//! A process is killed at every store of a lock, a semaphore, a condition and a barrier.

use std::sync::Arc;

use rustix::process::Signal;

use super::faults::{at_each_point, at_every_point, without_janitor};
use super::messages::{forever, home};
use super::processes::{Child, LONG, fork, isolated, raise, raw_fork, wait_until};
use crate::heap::layout::Taken;
use crate::raw::{
    self, Acquired, Barrier, Condition, Deadline, Lock, Released, Semaphore, Storage, WaitSlot,
};

fn soon() -> Deadline<'static> {
    Deadline::after(Some(LONG))
}

/// Long enough for a wait to look around once.
fn briefly() -> Deadline<'static> {
    Deadline::after(Some(std::time::Duration::from_millis(1)))
}

/// A child that has done `work`, and lives on.
fn stopped_after(work: impl FnOnce()) -> Child {
    let child = fork(|| {
        work();
        raise(Signal::STOP);
    });
    child.stopped()
}

fn kill(child: Child) {
    assert!(!child.signal(Signal::KILL).finished());
}

fn release(lock: &Lock) -> bool {
    lock.release(|| true) == Released::Yes
}

#[test]
fn inheriting_a_lock_and_releasing_it() {
    at_every_point(|trial| {
        let lock = Lock::create(&forever()).unwrap();
        kill(stopped_after(|| assert_eq!(lock.try_acquire(), Some(Acquired::Free))));
        let has_finished = trial.kill_during(|| {
            assert_eq!(lock.try_acquire(), Some(Acquired::FromTheKilled));
            assert!(release(&lock));
        });
        let acquired = lock.acquire(&soon()).unwrap().unwrap();
        assert!(acquired == Acquired::Free || !has_finished);
        assert_eq!(lock.try_acquire(), None);
        assert!(release(&lock) && lock.is_free());
    });
}

#[test]
fn one_that_comes_too_late_to_inherit_neither_ends_a_debt_nor_revives_one() {
    let was_held_up = |point: u32, until_the_end: bool| {
        let lock = Lock::create(&forever()).unwrap();
        kill(stopped_after(|| assert_eq!(lock.try_acquire(), Some(Acquired::Free))));
        assert!(lock.is_free());
        // The program's own release for the killed holder.
        let recovery = fork(|| {
            raise(Signal::STOP);
            lock.release(|| false);
        });
        let recovery = recovery.stopped();
        let late = fork(|| {
            let mut passed = 0;
            at_each_point(move || {
                passed += 1;
                if passed == point {
                    raise(Signal::STOP);
                }
            });
            let acquired = lock.try_acquire();
            at_each_point(|| {});
            assert!(acquired.is_none() || release(&lock));
        });
        let Some(late) = late.stopped_or_finished() else {
            kill(recovery);
            return false;
        };
        let has_inherited = lock.try_acquire().is_some();
        if has_inherited {
            lock.expect_release_for_the_killed();
        }
        assert!(has_inherited || point > 1);
        let (resume, mut late) =
            (|it: Child| assert!(it.signal(Signal::CONT).finished()), Some(late));
        late.take_if(|_| !until_the_end).into_iter().for_each(resume);
        resume(recovery);
        assert!(!has_inherited || release(&lock), "the recovery took the new owner's lock");
        let is_mine = lock.try_acquire().is_some();
        late.into_iter().for_each(resume);
        assert!(is_mine || lock.try_acquire().is_some());
        assert_eq!(lock.release(|| false), Released::Yes, "at point {point}");
        true
    };
    isolated(|| {
        without_janitor();
        for until_the_end in [false, true] {
            assert!((1..).take_while(|&point| was_held_up(point, until_the_end)).count() > 3);
        }
    });
}

#[test]
fn a_child_that_could_not_be_registered_inherits_a_lock() {
    isolated(|| {
        let lock = Lock::create(&forever()).unwrap();
        kill(stopped_after(|| assert_eq!(lock.try_acquire(), Some(Acquired::Free))));
        assert!(lock.is_free());
        let inherit = || {
            assert!(lock.hold().duplicate(&forever()).is_err());
            assert_eq!(lock.try_acquire(), Some(Acquired::FromTheKilled));
        };
        assert!(raw_fork(inherit).finished());
    });
}

#[test]
fn releasing_a_lock_that_another_sleeps_on() {
    at_every_point(|trial| {
        let lock = Lock::create(&forever()).unwrap();
        lock.try_acquire().unwrap();
        let waiter = fork(|| assert_eq!(lock.acquire(&soon()).unwrap(), Some(Acquired::Free)));
        wait_until("it sleeps", || waiter.is_asleep());
        trial.kill_during(|| assert!(release(&lock)));
        if lock.hold().block().view::<Taken>().by.get() == home().member() {
            assert!(release(&lock));
        }
        assert!(waiter.finished());
    });
}

#[test]
fn reaping_a_process_that_left_a_lock_taken() {
    at_every_point(|trial| {
        let lock = Lock::create(&forever()).unwrap();
        let leave_taken = || {
            lock.try_acquire().unwrap();
            raw::mark_exiting();
        };
        assert!(fork(leave_taken).finished());
        trial.kill_during(|| home().reap(&forever()).unwrap());
        assert!(!lock.is_free());
        assert!(release(&lock) && lock.is_free());
    });
}

#[test]
fn releasing_a_semaphore_that_another_sleeps_on() {
    at_every_point(|trial| {
        let semaphore = Semaphore::create(0, &forever()).unwrap();
        let waiter = fork(|| assert!(semaphore.acquire(&soon()).unwrap()));
        wait_until("it sleeps", || waiter.is_asleep());
        trial.kill_during(|| assert!(semaphore.release(1)));
        assert!(waiter.finished());
        assert_eq!(semaphore.value(), 0);
    });
}

#[test]
fn making_storage() {
    at_every_point(|trial| {
        drop(Storage::create(100, &forever()).unwrap());
        trial.kill_during(|| std::mem::forget(Storage::create(100, &forever()).unwrap().unwrap()));
    });
}

#[test]
fn waiting_on_a_condition() {
    at_every_point(|trial| {
        let condition = Condition::create(&forever()).unwrap();
        trial.kill_during(|| {
            let place = condition.enter(&forever()).unwrap();
            assert!(!condition.wait(&place, &Deadline::immediate()).unwrap());
            condition.leave(place, false).unwrap();
        });
        let places = [(); 2].map(|()| condition.enter(&forever()).unwrap());
        assert_eq!(condition.waiting().unwrap(), 2);
        condition.notify(1).unwrap();
        let is_notified = |place| condition.wait(&place, &briefly()).unwrap();
        assert_eq!(places.map(is_notified), [true, false]);
    });
}

#[test]
fn notifying() {
    at_every_point(|trial| {
        let condition = Condition::create(&forever()).unwrap();
        let places = [(); 3].map(|()| condition.enter(&forever()).unwrap());
        let has_finished = trial.kill_during(|| condition.notify(2).unwrap());
        let left = condition.waiting().unwrap();
        assert!(left == 1 || !has_finished);
        condition.notify(left - 1).unwrap();
        let is_notified = |place| condition.wait(&place, &briefly()).unwrap();
        assert_eq!(places.map(is_notified), [true, true, false]);
    });
}

#[test]
fn passing_on_a_dead_waiters_notification() {
    at_every_point(|trial| {
        let condition = Condition::create(&forever()).unwrap();
        let first = stopped_after(|| _ = condition.enter(&forever()).unwrap());
        let second = condition.enter(&forever()).unwrap();
        condition.notify(1).unwrap();
        kill(first);
        trial.victim(|| {
            home().reap(&forever()).unwrap();
            trial.arm();
            let latecomer = condition.enter(&forever()).unwrap();
            assert!(!condition.wait(&latecomer, &Deadline::immediate()).unwrap());
        });
        assert!(condition.wait(&second, &soon()).unwrap());
    });
}

fn arrive(barrier: &Barrier) -> (WaitSlot, usize) {
    barrier.arrive(3, &forever()).unwrap().unwrap()
}

fn has_passed(barrier: &Barrier, place: WaitSlot) -> bool {
    let verdict = barrier.wait(&place, &Deadline::immediate()).unwrap();
    let has_passed = verdict.unwrap_or_else(|| barrier.give_up(&place).unwrap());
    barrier.leave(place);
    has_passed
}

fn assert_a_round_passes(barrier: &Barrier) {
    let arrivals = [(); 3].map(|()| arrive(barrier));
    assert_eq!(arrivals.each_ref().map(|&(_, index)| index), [0, 1, 2]);
    barrier.pass().unwrap();
    assert_eq!(arrivals.map(|(place, _)| has_passed(barrier, place)), [true; 3]);
}

#[test]
fn completing_a_round() {
    at_every_point(|trial| {
        let barrier = Barrier::create(&forever()).unwrap();
        let places = [(); 2].map(|()| arrive(&barrier).0);
        let has_finished = trial.kill_during(|| {
            let (place, _) = arrive(&barrier);
            barrier.pass().unwrap();
            barrier.leave(place);
        });
        let [first, second] = places.map(|place| has_passed(&barrier, place));
        assert!(first == second && (first || !has_finished));
        assert_eq!(barrier.is_broken().unwrap(), !first);
        if !first {
            barrier.reset().unwrap();
        }
        assert_a_round_passes(&barrier);
    });
}

#[test]
fn a_round_that_is_finished_during_a_look_does_not_seem_broken() {
    at_every_point(|trial| {
        let barrier = Arc::new(Barrier::create(&forever()).unwrap());
        trial.kill_during(|| {
            barrier.arrive(1, &forever()).unwrap().unwrap();
            barrier.pass().unwrap();
        });
        let other = barrier.clone();
        at_each_point(move || {
            let arrive =
                || other.arrive(1, &forever()).unwrap().map(|(place, _)| other.leave(place));
            std::thread::scope(|scope| _ = scope.spawn(arrive));
        });
        let seemed_broken = barrier.is_broken().unwrap();
        at_each_point(|| {});
        assert_eq!(seemed_broken, barrier.is_broken().unwrap());
    });
}

#[test]
fn aborting_and_resetting() {
    at_every_point(|trial| {
        let barrier = Barrier::create(&forever()).unwrap();
        let places = [(); 2].map(|()| arrive(&barrier).0);
        trial.kill_during(|| {
            barrier.abort().unwrap();
            barrier.reset().unwrap();
        });
        assert_eq!(places.map(|place| has_passed(&barrier, place)), [false; 2]);
        barrier.reset().unwrap();
        assert_a_round_passes(&barrier);
    });
}
