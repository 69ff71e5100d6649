"""How calls end, for each way of making one."""

import asyncio
import os
import signal
import threading

import numpy as np
import pytest
import tensorhop
import torch
from support import DEADLINE, finish, kill, wait_until
from support.heap_probes import MIB, interrupt, started, stop, until_waiting, used
from tensorhop import Queue, Service, ShutDown, WorkerDiedError

pytest_plugins = ["support.rust_examples"]

WAYS = {
    "call": Service.call,
    "call_async": lambda *args: asyncio.run(Service.call_async(*args)),
    "submit": lambda *args: Service.submit(*args).result(DEADLINE),
}


@pytest.fixture(params=WAYS)
def call(request):
    return lambda service, obj, timeout=DEADLINE: WAYS[request.param](service, obj, timeout)


def serving(service, handler, **options):
    before = service.servers
    server = started(lambda: service.serve(handler, **options))
    wait_until(lambda: service.servers > before)
    return server


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


def throw(error):
    raise error


def die(_request=None):
    os.kill(os.getpid(), signal.SIGKILL)


def test_tensors_go_both_ways(call):
    service, shared = Service(), tensorhop.share(torch.zeros(2))
    serving(service, lambda it: {"sum": it["array"] + 1, "shared": it["shared"].add_(1)})
    reply = call(service, {"array": np.ones(MIB), "shared": shared})
    reply["shared"] += 1
    assert (reply["sum"] == 2).all() and shared.tolist() == [2, 2]


@pytest.mark.parametrize("error", [KeyError("k"), TimeoutError("own"), ShutDown("own")])
def test_a_handlers_exception_arrives_with_its_traceback(call, error):
    service = Service()
    serving(service, throw)
    with pytest.raises(type(error)) as raised:
        call(service, error)
    assert raised.value.args == error.args and "in throw" in str(raised.value.__cause__)


def test_what_cannot_travel_fails_only_its_call(call):
    service = Service()
    actions = [threading.Lock, Unreadable, lambda: throw(NeedsTwo(1, "\udcff")), int]
    serving(service, lambda number: actions[number]())
    for request, error, phrase in [
        (threading.Lock(), TypeError, "cannot pickle"),
        (Unreadable(), ValueError, "received the request"),
        (0, TypeError, "sent the handler's reply"),
        (1, ValueError, "no number"),
        (2, tensorhop.TensorhopError, "NeedsTwo: 1"),
    ]:
        with pytest.raises(error, match=phrase):
            call(service, request)
        assert call(service, 3) == 0


def test_a_call_waits_for_a_server(call):
    service = Service()
    started(lambda: (wait_until(lambda: service._waiting()), service.serve(abs)))
    assert call(service, -1) == 1


@pytest.mark.parametrize("end", [die, lambda _: throw(SystemExit)], ids=["killed", "exits"])
def test_a_servers_death_ends_its_call_and_the_next_server_goes_on(call, end):
    service = Service()
    server = serving(service, end)
    with pytest.raises(WorkerDiedError, match=f"pid {server.pid}"):
        call(service, 1)
    assert service.servers == 0
    serving(service, abs)
    assert call(service, -1) == 1


def test_a_thread_that_stops_serving_counts_as_dead(call):
    service = Service()

    def serve():
        with pytest.raises(KeyboardInterrupt):
            service.serve(throw)

    threading.Thread(target=serve, daemon=True).start()
    with pytest.raises(WorkerDiedError, match="stopped serving"):
        call(service, KeyboardInterrupt())


@pytest.mark.parametrize("size", [8, 8192, MIB])
def test_a_retry_is_unchanged_by_what_the_dead_wrote(call, size):
    service, tries = Service(retries=2), tensorhop.share(np.zeros(1))

    def handle(request):
        # PyTorch's own threads do not survive a fork.
        arrays = [*map(np.asarray, request)]
        total = int(sum(map(np.sum, arrays)))
        arrays[0][:] = arrays[1][:] = 0
        tries[0] += 1
        return total if tries[0] == 3 else die()

    for _ in range(3):
        serving(service, handle)
    assert call(service, (np.ones(size), torch.ones(size))) == 2 * size


def test_the_last_retry_leaves_an_earlier_server_its_request():
    service, kept = Service(retries=1), []

    def give_up(request):
        kept.extend(request)
        raise KeyboardInterrupt

    def overwrite(request):
        for array in request:
            array.fill(5)
        return "done"

    future = service.submit([np.zeros(size, np.uint8) for size in (2_000, MIB)])
    with pytest.raises(KeyboardInterrupt):
        service.serve(give_up)
    serving(service, overwrite)
    assert future.result(DEADLINE) == "done"
    assert [array.max() for array in kept] == [0, 0]


def test_a_request_that_kills_every_server_stops_and_spares_its_batch():
    service = Service(retries=2)
    futures = [service.submit(number) for number in range(4)]
    for _ in range(4):
        started(lambda: service.serve(lambda it: die() if 2 in it else it, max_batch=4))
    assert [futures[number].result(DEADLINE) for number in (0, 1, 3)] == [0, 1, 3]
    with pytest.raises(WorkerDiedError, match="request itself"):
        futures[2].result(DEADLINE)
    wait_until(lambda: service.servers == 1)


def test_a_call_that_timed_out_is_not_started_and_leaves_nothing(call):
    service, seen = Service(2), Queue()
    before = used()
    for _ in range(5):
        with pytest.raises(TimeoutError, match="no server is running"):
            call(service, np.ones(MIB), 0.01)
    assert used() - before < 4096
    serving(service, seen.put)
    call(service, "last")
    assert seen.get_many(9) == ["last"]


def test_a_reply_that_comes_too_late_is_freed(call):
    service, go = Service(), Queue()
    before = used()
    serving(service, lambda wait: (wait and go.get(), np.ones(MIB))[1])
    with pytest.raises(TimeoutError):
        call(service, True, 0.3)
    go.put(None)
    assert call(service, False).all()
    wait_until(lambda: used() - before < MIB)


def test_ctrl_c_abandons_a_call_and_ends_a_server():
    service = Service()
    interrupt(lambda: service.call(1))
    interrupt(lambda: service.serve(die))
    assert service.servers == 0 and "0 waiting" in repr(service)


def test_the_calls_of_a_dead_caller_are_not_started_and_give_up_their_room(call):
    service, seen = Service(1), Queue()
    caller = started(service.call, "dead")
    until_waiting(caller.pid, "call")
    kill(caller)
    with pytest.raises(TimeoutError, match="no server is running"):
        call(service, "timed out", 1.5)
    serving(service, seen.put)
    call(service, "alive")
    assert seen.get_many(9) == ["alive"]


def test_nothing_grows_with_callers_that_have_come_and_gone():
    service = Service()
    before = used()
    server = serving(service, abs)
    for number in range(200):
        finish(started(service.call, number))
    kill(server)
    wait_until(lambda: used() <= before)


def test_a_full_service_holds_callers_back(call):
    service = Service(2)
    futures = [service.submit(number) for number in (-1, -2)]
    with pytest.raises(TimeoutError, match="maxsize"):
        call(service, -3, 0.05)
    caller = os.getpid()
    started(lambda: (until_waiting(caller, "put"), service.serve(abs)))
    assert [call(service, -3), *(future.result(DEADLINE) for future in futures)] == [3, 1, 2]


def test_a_stopped_server_delays_only_its_own_call(call):
    service, inside, go = Service(), Queue(), Queue()
    stopped = serving(service, lambda it: (inside.put(None), go.get(), it)[-1])
    future = service.submit("first")
    inside.get(timeout=DEADLINE)
    stop(stopped)
    serving(service, str.upper)
    assert call(service, "second") == "SECOND"
    os.kill(stopped.pid, signal.SIGCONT)
    go.put(None)
    assert future.result(DEADLINE) == "first"


def test_shutdown_drains(call):
    service, go = Service(), Queue()
    server = serving(service, lambda it: go.get() or it)
    futures = [service.submit(number) for number in range(5)]
    service.shutdown()
    with pytest.raises(ShutDown):
        call(service, 5)
    for _ in futures:
        go.put(None)
    assert [future.result(DEADLINE) for future in futures] == list(range(5))
    finish(server)


@pytest.mark.parametrize("immediate", [False, True])
def test_a_shutdown_with_no_server_ends_the_calls_that_wait(call, immediate):
    service = Service()
    started(lambda: (wait_until(lambda: service._waiting()), service.shutdown(immediate)))
    with pytest.raises(ShutDown):
        call(service, 1)


def test_a_restarted_server_finds_its_callers_by_name(programs, tmp_path):
    name = str(tmp_path / "service")
    first = programs.start("servers:answer_with_pid", name)
    with Service.open(name, create=True) as service:
        assert service.call(None, DEADLINE) == first.pid
        first.kill()
        first.wait()
        future = service.submit(None)
        assert programs.start("servers:answer_with_pid", name).pid == future.result(DEADLINE)


def test_a_spawned_child_gets_it():
    service = Service()
    server = started(Service.serve, service, abs, method="spawn")
    assert service.call(-1, DEADLINE) == 1
    service.shutdown()
    finish(server)


def test_rust_serves_and_calls(echo, tmp_path):
    with Service(name=tmp_path / "one") as service:
        asking = threading.Thread(target=echo.ask, args=(f"serve:{tmp_path}/one",), daemon=True)
        asking.start()
        assert service.call({"row": np.float32([1])}, DEADLINE)["row"].tolist() == [2]
        with pytest.raises(tensorhop.TensorhopError, match="only Python can read"):
            service.call({1}, DEADLINE)
        service.shutdown()
        asking.join(DEADLINE)
    with Service(name=tmp_path / "two") as service:
        replies = [np.float32([7])]
        serving(service, lambda _: replies.pop())
        assert echo.ask(f"call:{tmp_path}/two").tolist() == [7]
        assert echo.ask(f"call:{tmp_path}/two") == "IndexError: pop from empty list"
