"""What programs do with the standard queues beyond their documented methods."""

import inspect
import multiprocessing.queues
import multiprocessing.synchronize
import pickle
import queue
import threading
import weakref

import pytest
import tensorhop
import tensorhop.multiprocessing as mp
from support import DEADLINE, finish, wait_until
from support.routes import run


@pytest.fixture(params=[multiprocessing, mp], ids=["standard", "drop-in"])
def module(request):
    """Each recipe also runs on the standard library, which shows that it is a real one."""
    return request.param


@pytest.mark.parametrize("name", ["Queue", "JoinableQueue", "SimpleQueue"])
def test_a_queue_has_the_standard_class_and_its_attributes(name):
    ours, standard = getattr(mp, name)(), getattr(multiprocessing, name)()
    assert isinstance(ours, type(standard))
    missing = {part for part in dir(standard) if not hasattr(ours, part)}
    assert missing <= {"_cond", "_unfinished_tasks"}


def test_events_contexts_and_processes_have_the_standard_classes():
    assert isinstance(mp.Event(), multiprocessing.synchronize.Event)
    assert isinstance(mp.Process(), multiprocessing.Process)
    assert isinstance(mp.context._default_context, multiprocessing.context.DefaultContext)
    for method in mp.get_all_start_methods():
        ours, standard = mp.get_context(method), multiprocessing.get_context(method)
        assert isinstance(ours, type(standard))
        assert isinstance(ours.Process(), standard.Process)


@pytest.mark.parametrize("make", [mp.Queue, mp.JoinableQueue])
def test_put_and_get_are_native(make):
    jobs = make()
    assert all(map(inspect.isbuiltin, [jobs.put, jobs.get, jobs.put_nowait, jobs.get_nowait]))


def test_the_reader_is_one_object(module):
    jobs = module.Queue()
    jobs.put(1)
    (ready,) = mp.connection.wait([jobs._reader], DEADLINE)
    assert ready is jobs._reader


def test_the_reader_does_not_keep_its_queue():
    jobs = mp.Queue()
    jobs._reader.poll()
    alive = weakref.ref(jobs)
    del jobs
    assert alive() is None


@pytest.mark.parametrize("name", ["Queue", "SimpleQueue"])
def test_the_ends_carry_bytes(module, name):
    jobs = getattr(module, name)()
    with jobs._wlock:
        jobs._writer.send_bytes(b"--no pickle--", 2, 9)
        jobs._writer.send_bytes(b"abc")
    room = bytearray(4)
    with jobs._rlock:
        assert jobs._reader.recv_bytes() == b"no pickle"
        assert (jobs._reader.recv_bytes_into(room, 1), room) == (3, b"\0abc")
    jobs.put({"sent": "whole"})
    assert pickle.loads(jobs._reader.recv_bytes()) == {"sent": "whole"}
    jobs._writer.send_bytes(pickle.dumps({"sent": "pickled"}))
    assert jobs.get() == {"sent": "pickled"}


def send_on(writer):
    writer.send("through the end")


def test_an_end_can_go_to_a_child(module):
    jobs = module.SimpleQueue()
    finish(run(send_on, jobs._writer, context=mp.get_context("spawn")))
    assert jobs.get() == "through the end"


def test_a_subclass_may_work_the_parts_itself(module):
    class ByHand(module.queues.Queue):
        def put(self, obj, block=True, timeout=None):
            if not self._sem.acquire(block, timeout):
                raise queue.Full
            with self._notempty:
                if self._thread is None:
                    self._start_thread()
                self._buffer.append(obj)
                self._notempty.notify()

        def get(self):
            with self._rlock:
                data = self._recv_bytes()
            self._sem.release()
            return pickle.loads(data)

    jobs = ByHand(2, ctx=module.get_context())
    jobs._after_fork()
    jobs.put(1)
    assert jobs._sem.get_value() == 1
    jobs.put(2)
    assert jobs._sem._semlock._is_zero()
    with pytest.raises(queue.Full):
        jobs.put(3, timeout=0.01)
    wait_until(lambda: not jobs._buffer)
    assert [jobs.get(), jobs.get()] == [1, 2]


@pytest.mark.parametrize("name", ["Queue", "JoinableQueue"])
def test_the_nowait_methods_go_through_a_subclass(module, name):
    class Counting:
        count = 0

        def put(self, *args):
            super().put(*args)
            self.count += 1

        def get(self, *args):
            item = super().get(*args)
            self.count -= 1
            return item

    class Counted(Counting, getattr(module.queues, name)):
        pass

    jobs = Counted(ctx=module.get_context())
    jobs.put_nowait("item")
    assert jobs.count == 1
    wait_until(lambda: not jobs.empty())
    assert (jobs.get_nowait(), jobs.count) == ("item", 0)


@pytest.mark.parametrize("name", ["Queue", "JoinableQueue"])
def test_a_subclass_hears_of_an_item_that_cannot_be_sent(module, name):
    heard, lock = [], threading.Lock()

    class Safe(getattr(module.queues, name)):
        def put(self, obj, *args):
            super().put(obj, *args)

        def _on_queue_feeder_error(self, error, obj):
            heard.append((type(error), obj))

    jobs = Safe(1, ctx=module.get_context())
    jobs.put(lock)
    jobs.put("next")
    with pytest.raises(queue.Full):
        jobs.put_nowait("too many")
    assert (jobs.get(timeout=DEADLINE), heard) == ("next", [(TypeError, lock)])
    jobs.close()
    with pytest.raises(ValueError, match="closed"):
        jobs.put("late")


def test_a_subclass_without_the_hook_still_raises():
    class Logged(mp.queues.Queue):
        def put(self, obj):
            super().put(obj)

    with pytest.raises(TypeError, match="pickle"):
        Logged().put(threading.Lock())


@pytest.mark.parametrize("error_class", [OSError, ValueError])
def test_a_closed_simple_queue_raises_what_either_kind_of_program_expects(error_class):
    jobs = mp.SimpleQueue()
    jobs.close()
    for call in (jobs.get, jobs.empty, lambda: jobs.put(1)):
        with pytest.raises(error_class, match="closed"):
            call()


def test_a_simple_queue_takes_what_a_pipe_would_and_one_message_more():
    jobs = mp.SimpleQueue()
    for message in (tensorhop.empty(1 << 20, "u1"), bytes(60_000), bytes(5 << 20)):
        jobs.put(message, False)
    with pytest.raises(mp.queues.Full):
        jobs.put(None, timeout=0.01)
    assert [len(jobs.get()) for _ in range(3)] == [1 << 20, 60_000, 5 << 20]


@pytest.mark.parametrize("name", ["maxsize", "name", "size", "closed", "_name"])
def test_a_subclass_may_use_any_name_that_the_standard_class_leaves_free(module, name):
    class Own(module.queues.Queue):
        def __init__(self):
            super().__init__(3, ctx=module.get_context())
            setattr(self, name, int)

    jobs = Own()
    jobs.put(1)
    assert (jobs.get(timeout=DEADLINE), getattr(jobs, name)) == (1, int)
    jobs.close()
