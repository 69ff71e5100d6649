//! A caller or a server is killed at every store of a call.

use std::sync::Arc;
use std::time::Duration;

use super::faults::{at_every_point, settle};
use super::messages::*;
use super::processes::isolated;
use crate::heap::audit::Tally;
use crate::message::value::with_draft;
use crate::raw::{Deadline, Ending, Pending, Server};
use crate::{Error, Service, Value};

fn service(retries: u32) -> Service {
    Service::builder().retries(retries).create().unwrap()
}

fn begin(service: &Service, request: &Value) -> Pending {
    // SAFETY: see `with_draft`.
    with_draft(request, |draft| unsafe { service.0.begin(draft, &forever()) }).unwrap()
}

/// Answers the calls that wait, with their numbers plus 100, after spoiling them. Returns those.
fn serve_waiting(server: &mut Server, most: usize) -> Vec<i64> {
    let count = match server.take(most, Duration::ZERO, &Deadline::immediate()) {
        Err(Error::Empty) => 0,
        other => other.unwrap(),
    };
    let answer = |index| {
        let request = Value::decode(&server.open(index, &forever()).unwrap()).unwrap();
        let (id, Value::List(parts)) = (check(&request), &request) else { unreachable!() };
        for copy in parts.iter().filter_map(Value::as_tensor).filter(|it| !it.is_shared()) {
            copy.write_bytes(&vec![0; copy.shape()[0] as usize]).unwrap();
        }
        // SAFETY: see `with_draft`.
        with_draft(&inline(id + 100), |it| unsafe { server.answer(index, it, false, &forever()) })
            .unwrap();
        id
    };
    let ids = (0..count).map(answer).collect();
    server.deliver(&forever()).unwrap();
    ids
}

/// Its reply's number, or `None` if its server has died. This process serves it if it waits.
fn outcome(service: &Service, call: Pending) -> Option<i64> {
    let (call, tracker) = (Arc::new(call), service.0.tracker(&forever()).unwrap());
    tracker.add(&call, ());
    let mut server = service.0.server().unwrap();
    for _ in 0..3 {
        if !tracker.ended(&forever()).unwrap().is_empty() {
            break;
        }
        home().reap(&forever()).unwrap();
        overwrite_free_memory(&home());
        while !serve_waiting(&mut server, 1).is_empty() {}
    }
    match call.ending().unwrap() {
        Ending::Replied(mut reply) => {
            Some(check(&Value::decode(&reply.open(&forever()).unwrap()).unwrap()))
        }
        Ending::Died => None,
        Ending::Raised(_) => panic!("it raised"),
    }
}

#[test]
fn a_server_dies_and_no_retry_is_left() {
    at_every_point(|trial| {
        let service = service(0);
        let call = begin(&service, &inline(1));
        let has_finished = trial
            .kill_during(|| assert_eq!(serve_waiting(&mut service.0.server().unwrap(), 1), [1]));
        let found = outcome(&service, call);
        assert!(found == Some(101) || !has_finished && found.is_none(), "found {found:?}");
        assert_eq!(service.servers(), 0);
    });
}

#[test]
fn a_server_dies_and_another_gets_the_batch_unchanged() {
    at_every_point(|trial| {
        let service = service(1);
        let calls = [inline(1), attached(2)].map(|request| begin(&service, &request));
        trial
            .kill_during(|| assert_eq!(serve_waiting(&mut service.0.server().unwrap(), 2), [1, 2]));
        assert_eq!(calls.map(|call| outcome(&service, call)), [Some(101), Some(102)]);
    });
}

#[test]
fn the_last_retry_leaves_an_earlier_server_its_request() {
    at_every_point(|trial| {
        let service = service(1);
        let call = begin(&service, &message(1, [copied(1, 100_000)]));
        let mut first = service.0.server().unwrap();
        first.take(1, Duration::ZERO, &forever()).unwrap();
        let kept = Value::decode(&first.open(0, &forever()).unwrap()).unwrap();
        drop(first);
        let (call, tracker) = (Arc::new(call), service.0.tracker(&forever()).unwrap());
        tracker.add(&call, ());
        assert!(tracker.ended(&forever()).unwrap().is_empty() && !call.is_running());
        trial.kill_during(|| assert_eq!(serve_waiting(&mut service.0.server().unwrap(), 1), [1]));
        settle(&home());
        overwrite_free_memory(&home());
        assert_eq!(check(&kept), 1);
    });
}

#[test]
fn a_caller_dies_and_none_of_its_calls_is_started() {
    at_every_point(|trial| {
        let service = service(1);
        let first = begin(&service, &inline(1));
        trial.kill_during(|| {
            let calls = [2, 3].map(|id| begin(&service, &inline(id)));
            assert!(calls[0].withdraw());
            std::mem::forget(calls);
        });
        let last = begin(&service, &inline(4));
        assert_eq!(serve_waiting(&mut service.0.server().unwrap(), 9), [1, 4]);
        assert_eq!([first, last].map(|call| outcome(&service, call)), [Some(101), Some(104)]);
    });
}

#[test]
fn a_caller_dies_while_it_has_a_call_tried_again() {
    at_every_point(|trial| {
        let service = service(1);
        trial.victim(|| {
            let (call, mut server) = (begin(&service, &inline(1)), service.0.server().unwrap());
            server.take(1, Duration::ZERO, &forever()).unwrap();
            trial.arm();
            drop(server);
            assert!(matches!(
                call.wait(&Deadline::after(Some(Duration::from_millis(1)))),
                Err(Error::NoReply(_))
            ));
        });
        assert_eq!(outcome(&service, begin(&service, &inline(2))), Some(102));
    });
}

#[test]
fn a_process_dies_while_it_shuts_the_service_down() {
    at_every_point(|trial| {
        let service = service(0);
        let calls = [1, 2].map(|id| begin(&service, &inline(id)));
        let has_finished = trial.kill_during(|| service.0.shut_down(true, &forever()).unwrap());
        let served = serve_waiting(&mut service.0.server().unwrap(), 2);
        for (id, call) in (1..).zip(calls) {
            match call.wait(&forever()) {
                Ok(Ending::Replied(_)) => assert!(!has_finished && served.contains(&id)),
                other => assert!(matches!(other, Err(Error::ShutDown)) && !served.contains(&id)),
            }
        }
    });
}

#[test]
fn handlers_fail_alone_or_as_a_batch() {
    isolated(|| {
        let service = service(0);
        let handler = |batch: Vec<Value>| match check(&batch[0]) {
            1 => Ok(batch),
            2 => Ok(Vec::new()),
            _ => Err("no such number"),
        };
        std::thread::scope(|threads| {
            threads.spawn(|| service.serve_batches(4, Duration::ZERO, handler).unwrap());
            let call = |id| {
                service.call(&inline(id), None).map(|it| check(&it)).map_err(|it| it.to_string())
            };
            let found = [1, 2, 3].map(call);
            service.shutdown().unwrap();
            assert_eq!(found[0], Ok(1));
            assert!(found[1].as_ref().is_err_and(|why| why.contains("0 replies for 1")));
            assert_eq!(found[2], Err("no such number".into()));
        });
        assert!(matches!(service.call(&inline(1), None), Err(Error::ShutDown)));
        drop(service);
        assert_eq!(settle(&home()), Tally::IDLE);
    });
}
