"""Messages for which the heap has no room, which their readers fetch from their senders."""

import os
import socket

import pytest
from support import DEADLINE
from support.command import RUN
from tensorhop.multiprocessing import _parcels

SMALL_HEAP = {"TENSORHOP_BUDGET": "4MiB"}


def fetch(parcel):
    return _parcels._fetch(parcel.address, parcel.question, parcel.answer, parcel.size, None)


def connected_to(parcel):
    (end := socket.socket(socket.AF_UNIX)).connect(parcel.address)
    return end


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_a_sender_goes_on_if_the_reader_is_killed(programs, kind):
    source = f"""
        import os, tensorhop.multiprocessing as mp
        from support import finish
        from tensorhop.multiprocessing import _parcels
        context = mp.get_context("fork")
        queue = context.{kind}()
        def die_before_fetching():
            _parcels.socket.socket.connect = lambda *_: os.kill(os.getpid(), 9)
            queue.get()
        (reader := context.Process(target=die_before_fetching)).start()
        (sender := context.Process(target=lambda: [*map(queue.put, (bytes(8 << 20), 1))])).start()
        reader.join()
        assert reader.exitcode == -9 and queue.get() == 1
        finish(sender)
    """
    programs.run_source(source, env=SMALL_HEAP)


def test_the_child_of_a_bare_fork_hands_over_its_own(programs):
    source = """
        import os, threading, tensorhop.multiprocessing as mp
        queue = mp.get_context("fork").SimpleQueue()
        threading.Thread(target=queue.put, args=(b"p" * (8 << 20),)).start()
        assert queue.get() == b"p" * (8 << 20)
        child = os.fork() or queue.put(b"c" * (8 << 20)) or os._exit(0)
        assert queue.get() == b"c" * (8 << 20) and os.waitpid(child, 0)[1] == 0
    """
    programs.run_source(source, env=SMALL_HEAP)


@pytest.mark.parametrize("question", [b"?", bytes(16)])
def test_only_the_right_secret_fetches_one(question):
    parcel = _parcels.Parcel("contents")
    with connected_to(parcel) as stranger:
        stranger.sendall(question)
        assert stranger.recv(1) == b""
    assert not parcel.is_fetched.is_set()
    assert fetch(parcel) == "contents" and parcel.is_fetched.wait(DEADLINE)


def test_one_who_connects_and_is_silent_delays_nobody():
    parcel = _parcels.Parcel("contents")
    with connected_to(parcel):
        assert fetch(parcel) == "contents"


def test_one_arrives_under_gevent_and_blocks_no_signal(programs):
    pytest.importorskip("gevent")
    source = """
        from gevent import monkey
        monkey.patch_all()
        import signal, sys, tensorhop.multiprocessing as mp
        from support import finish
        context = mp.get_context("fork")
        queue = context.Queue()
        read = lambda: sys.exit(queue.get() != bytes(8 << 20))
        (reader := context.Process(target=read)).start()
        queue.put(bytes(8 << 20))
        finish(reader)
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    """
    programs.run_source(source, env=SMALL_HEAP)


def test_nothing_is_unpickled_from_one_who_lacks_the_senders_secret():
    parcel = _parcels.Parcel("contents")
    with pytest.raises(ConnectionError, match="sender of this message ended"):
        _parcels._fetch(parcel.address, parcel.question, os.urandom(16), parcel.size, None)


def test_a_task_that_no_worker_fetches_goes_with_its_pool(programs):
    source = """
        import gc, multiprocessing, time
        from support import DEADLINE, wait_until
        with multiprocessing.get_context("fork").Pool(1) as pool:
            from tensorhop.multiprocessing import _parcels
            pool.apply_async(time.sleep, [DEADLINE])
            pool.apply_async(len, [bytes(8 << 20)])
            wait_until(lambda: _parcels._parcels)
        del pool
        gc.collect()
        assert not _parcels._parcels
    """
    programs.run_source(source, launcher=RUN, env=SMALL_HEAP)


def test_a_worker_that_dies_as_it_hands_its_result_over_fails_like_any_other(programs):
    source = """
        import multiprocessing, os, pytest, tensorhop
        from support import DEADLINE
        from tensorhop.multiprocessing import _parcels
        _parcels.Parcel.hand_over = lambda *_: os.kill(os.getpid(), 9)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            with pytest.raises(multiprocessing.TimeoutError) as caught:
                pool.apply_async(bytes, [8 << 20]).get(DEADLINE)
            assert isinstance(caught.value, tensorhop.WorkerDiedError)
            assert pool.apply(abs, [-1]) == 1
    """
    programs.run_source(source, launcher=RUN, env=SMALL_HEAP)
