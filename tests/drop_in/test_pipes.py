"""A pipe whose large messages go through the heap is still a pipe."""

import multiprocessing
import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import managers

import numpy as np
import pytest
import tensorhop
import tensorhop.multiprocessing as mp
from support import DEADLINE, finish, kill, wait_until

FORK = mp.get_context("fork")
LARGE = np.arange(1 << 20)
both_kinds = pytest.mark.parametrize("duplex", [False, True])


def in_pipes():
    return sum(heap.in_transit_host_bytes for heap in tensorhop.stats().heaps)


def await_start(reader):
    assert select.select([reader], [], [], DEADLINE)[0]


@pytest.fixture
def thread():
    pool = ThreadPoolExecutor(1)
    yield pool
    pool.shutdown(wait=False)


@both_kinds
def test_a_large_message_waits_for_its_reader_and_the_end_follows_it(thread, duplex):
    reader, writer = mp.Pipe(duplex)
    sent = thread.submit(lambda: [writer.send(LARGE), writer.send("next"), writer.close()])
    await_start(reader)
    with pytest.raises(TimeoutError):
        sent.result(0.3)
    assert in_pipes() >= LARGE.nbytes
    assert (reader.recv() == LARGE).all() and reader.recv() == "next"
    with pytest.raises(EOFError):
        reader.recv()


@both_kinds
def test_whatever_fits_a_standard_pipe_is_sent_without_a_reader(duplex):
    reader, writer = mp.Pipe(duplex)
    os.set_blocking(writer.fileno(), False)
    room = os.write(writer.fileno(), bytes(64 << 20))
    reader, writer = mp.Pipe(duplex)
    writer.send(bytes(room - 4096))
    assert reader.recv() == bytes(room - 4096)


@both_kinds
def test_a_reader_that_leaves_breaks_the_pipe_and_frees_the_message(thread, duplex):
    reader, writer = mp.Pipe(duplex)
    before, sent = in_pipes(), thread.submit(writer.send, LARGE)
    await_start(reader)
    reader.close()
    assert isinstance(sent.exception(DEADLINE), BrokenPipeError | ConnectionResetError)
    assert in_pipes() <= before


PLAIN_READER = """
import sys
from multiprocessing.connection import Connection
end = Connection(int(sys.argv[1]))
first, second, third = end.recv(), end.recv(), end.recv_bytes()
assert "tensorhop" not in sys.modules
print(first["a"].sum(), first["a"].flags.writeable, len(first["b"]), second, len(third))
"""


@both_kinds
def test_a_program_with_only_the_descriptor_reads_everything(thread, duplex):
    reader, writer = mp.Pipe(duplex)
    message = {"a": LARGE, "b": bytes(1 << 20)}
    # The descriptor is given away only when the first message is on its way.
    thread.submit(lambda: [writer.send(message), writer.send(5), writer.send_bytes(LARGE)])
    await_start(reader)
    command = [sys.executable, "-c", PLAIN_READER, str(reader.fileno())]
    output = subprocess.check_output(command, pass_fds=[reader.fileno()], timeout=DEADLINE)
    assert output.decode() == f"{LARGE.sum()} True {1 << 20} 5 {LARGE.nbytes}\n"


@both_kinds
def test_the_bytes_of_a_message_are_its_pickle_and_can_be_passed_on(thread, duplex):
    reader, writer = mp.Pipe(duplex)
    thread.submit(lambda: [writer.send(LARGE) for _ in range(3)])
    data, room = reader.recv_bytes(), bytearray(2 * LARGE.nbytes)
    assert (pickle.loads(data) == LARGE).all()
    # A process's first array has a longer pickle than its later ones.
    length = reader.recv_bytes_into(room)
    assert len(room.rstrip(b"\0")) == length and (pickle.loads(room[:length]) == LARGE).all()
    other_reader, other_writer = mp.Pipe(duplex)
    relay = threading.Thread(target=other_writer.send_bytes, args=(data,))
    relay.start()
    assert (other_reader.recv() == LARGE).all()
    with pytest.raises(OSError, match="bad message length"):
        reader.recv_bytes(LARGE.nbytes)
    reader.close()


@both_kinds
def test_a_writer_that_is_killed_while_it_waits_leaves_a_whole_message(duplex):
    reader, writer = mp.Pipe(duplex)
    child = FORK.Process(target=writer.send, args=(LARGE,))
    child.start()
    await_start(reader)
    kill(child)
    tensorhop.stats()
    writer.send("next")
    assert (reader.recv() == LARGE).all() and reader.recv() == "next"


def _send_until_interrupted(writer):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        writer.send(LARGE)
    writer.send("next")


def test_ctrl_c_ends_the_wait_and_tears_nothing():
    reader, writer = mp.Pipe()
    child = FORK.Process(target=_send_until_interrupted, args=(writer,))
    child.start()
    await_start(reader)
    os.kill(child.pid, signal.SIGINT)
    finish(child)
    assert (reader.recv() == LARGE).all() and reader.recv() == "next"


def test_a_signal_while_the_reader_spins_ends_its_wait(programs):
    programs.run("alarm_in_recv.py")


def test_a_pipe_blocks_is_not_inherited_and_fails_as_the_standard_one_does(programs):
    here, there = mp.Pipe()
    assert all(os.get_blocking(it.fileno()) for it in (here, there))
    assert not any(os.get_inheritable(it.fileno()) for it in (here, there))
    programs.call(make_pipes_until_refused)


def make_pipes_until_refused():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    with pytest.raises(OSError, match=r"^\[Errno 24\] Too many open files$"):
        _kept = [mp.Pipe() for _ in range(64)]


def test_unread_messages_go_with_the_pipe():
    before, (reader, writer) = in_pipes(), mp.Pipe()
    child = FORK.Process(target=writer.send, args=(LARGE,))
    child.start()
    await_start(reader)
    kill(child)
    reader.close()
    writer.close()
    wait_until(lambda: in_pipes() <= before)


def _send_in_turn(writer, lock, number):
    for size in range(0, 100_000, 1000):
        with lock:
            writer.send(np.full(size, number))


@both_kinds
def test_readers_of_both_sorts_can_take_turns(duplex):
    from multiprocessing.connection import Connection

    (reader, writer), lock = mp.Pipe(duplex), FORK.Lock()
    children = [FORK.Process(target=_send_in_turn, args=(writer, lock, n)) for n in range(3)]
    for child in children:
        child.start()
    readers = reader, Connection(os.dup(reader.fileno()))
    arrived = [readers[turn % 2].recv() for turn in range(300)]
    finish(*children)
    for number in range(3):
        sizes = [len(each) for each in arrived if len(each) and (each == number).all()]
        assert sizes == list(range(1000, 100_000, 1000))


def small_arrays():
    grid = np.arange(24.0).reshape(4, 6)
    yield from (grid, grid.T, grid[::2], grid[:0], grid[:, None], np.array(3), np.arange(1000))
    yield from (grid.astype(code) for code in "?bBhHiIlLqQefFD")
    yield pickle.loads(pickle.dumps(grid))
    yield np.frombuffer(b"\x01\x00\xc0\x7f" * 300, np.float32)
    yield np.zeros(2, np.dtype("i4", metadata={"unit": "m"}))
    yield np.zeros(2, ("i4", [("low", "i2"), ("high", "i2")]))


def test_small_arrays_arrive_as_the_standard_pipe_brings_them():
    def look(array):
        flags, dtype = array.flags, array.dtype
        layout = array.shape, array.strides, flags.writeable, flags.owndata, flags.aligned
        return dtype, dtype.metadata, dtype.names, layout, array.tobytes()

    reader, writer = mp.Pipe()
    for array in small_arrays():
        writer.send([array, array])
        first, second = reader.recv()
        # From Python 3.14 on the default is 5, whose arrays may be read-only and own no memory.
        standard = [pickle.loads(pickle.dumps(array, it)) for it in (4, pickle.DEFAULT_PROTOCOL)]
        assert first is second and look(first) in map(look, standard)


@pytest.mark.parametrize("make", [FORK.Manager, multiprocessing.get_context("fork").Manager])
def test_a_managers_last_answer_finds_its_client(make, monkeypatch, tmp_path):
    def slow_shutdown(server, end):
        end.send(("#RETURN", None))
        # A client that leaves does so at once.
        (tmp_path / ("left" if end.poll(0.2) else "stayed")).touch()
        server.stop_event.set()

    monkeypatch.setattr(managers.Server, "shutdown", slow_shutdown)
    make().shutdown()
    assert os.listdir(tmp_path) == ["stayed"]
