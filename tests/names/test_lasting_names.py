"""`open(name, create=True)`, and `tensorhop keep`."""

import gc
import os
import secrets
import signal
import subprocess

import pytest
import tensorhop
from support import DEADLINE, finish, kill
from support.command import COMMAND, report
from support.command import tensorhop as run_command
from support.heap_probes import descriptors, idle, started, stop
from tensorhop import Latest, Queue, Store


@pytest.fixture(params=["plain", "path"])
def name(request, tmp_path):
    return secrets.token_hex(8) if request.param == "plain" else str(tmp_path / "name")


def holder(action):
    """A process that keeps what `action` returns."""
    ready = Queue()
    process = started(lambda: (action(), ready.put(None), idle()))
    ready.get(timeout=DEADLINE)
    return process


def is_free(name):
    try:
        Queue(name=name).close()
    except FileExistsError:
        return False
    return True


def filled(name):
    store = Store.open(name, create=True, maxbytes=1000)
    store["a"] = 1
    return store


def test_a_name_lasts_while_any_opener_lives(name):
    creator = holder(lambda: filled(name))
    for create in (True, False, True):
        heir = holder(lambda create=create: Store.open(name, create=create))
        kill(creator)
        creator = heir
    with Store.open(name, create=True, maxbytes=5) as store:
        assert dict(store) == {"a": 1} and store.maxbytes == 1000
    assert not is_free(name)
    kill(creator)
    with Store.open(name, create=True) as store:
        assert not store


@pytest.mark.parametrize("cls", [Queue, Latest, Store, tensorhop.Service])
def test_nothing_is_left_after_the_last_handle(cls, name, tmp_path):
    cls().close()
    before = descriptors()
    first, second = cls.open(name, create=True), cls.open(name, create=True)
    first.close()
    assert not is_free(name) and name[-20:] in repr(second)
    second.close()
    assert not os.listdir(tmp_path) and is_free(name) and len(descriptors()) <= len(before)


def test_a_handle_that_is_only_dropped_keeps_the_name_and_nothing_piles_up(name):
    counts = []
    for number in range(20):
        assert Store.open(name, create=True).get_or_create("a", lambda n=number: n) == 0
        counts.append(len(descriptors()))
    assert min(counts[10:]) <= max(counts[:5])
    Store.open(name).close()
    assert is_free(name)


def test_programs_that_start_together_get_the_same_channel(name):
    barrier = tensorhop.get_context("fork").Barrier(6)

    def work(number):
        for turn in range(20):
            barrier.wait(DEADLINE)
            with Store.open(name, 0, create=True) as store:
                store[turn, number] = None
                barrier.wait(DEADLINE)
                assert sorted(store) == [(turn, other) for other in range(6)]
                barrier.wait(DEADLINE)

    finish(*[started(work, number) for number in range(6)])


def test_a_forked_child_does_not_keep_it(name):
    queue = Queue.open(name, create=True, maxsize=2)
    holder(int)
    queue.close()
    assert is_free(name)


def test_a_stopped_opener_is_in_the_way_only_if_it_is_alone(name):
    stopped = holder(lambda: filled(name))
    other = holder(lambda: Store.open(name))
    stop(stopped)
    with Store.open(name, DEADLINE, create=True) as store:
        assert store["a"] == 1
    kill(other)
    with pytest.raises(TimeoutError, match="resume or end"):
        Store.open(name, 0, create=True)


def test_an_exclusive_name_is_joined_and_still_ends_with_its_creator(name):
    with Queue(name=name) as created:
        opened = Queue.open(name, create=True)
        created.put(1)
        assert "create=True" in run_command("keep", name, status=1).stderr
    assert opened.get_nowait() == 1 and is_free(name)


def test_mistakes_are_named_and_lose_nothing(name, tmp_path):
    with filled(name) as store:
        with pytest.raises(ValueError, match="is a Store, not a Queue"):
            Queue.open(name, create=True)
        with pytest.raises(TypeError, match="add create=True"):
            Store.open(name, maxbytes=1)
        with pytest.raises(TypeError, match="maxsize"):
            Store.open(name, create=True, maxsize=1)
        assert store["a"] == 1
    (tmp_path / "file").write_text("mine")
    with pytest.raises(FileExistsError):
        Store.open(tmp_path / "file", create=True)
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_keep_holds_a_name_and_its_contents(programs, name, ending, tmp_path):
    command = [*COMMAND, "keep", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as keeper:
        try:
            assert "waiting" in keeper.stdout.readline()
            loader = programs.start("stored:load", name)
            assert "keeping the store" in keeper.stdout.readline()
            assert loader.stdout.readline() == "ready\n"
            # This one has a heap of its own, which its container lies in.
            programs.run("stored:add_frozen", name)
            loader.kill()
            loader.wait()
            programs.run("stored:check", name)
            (heap, *_) = report("top", "--once", str(keeper.pid))["heaps"]
            assert [(each["kind"], each["depth"]) for each in heap["channels"]] == [("store", 2)]
        finally:
            keeper.send_signal(ending)
    assert keeper.returncode == 128 + ending and is_free(name) and not (tmp_path / "name").exists()


def test_a_subclass_keeps_its_own_destructor_and_the_name(name):
    class Noting:
        def __del__(self):
            ended.append(type(self).__name__)

    class Both(Store, Noting):
        pass

    ended = []
    Both.open(name, create=True)["a"] = 1
    with Store.open(name, 0) as store:
        assert ended == ["Both"] and store["a"] == 1
    assert is_free(name)


def test_a_destructor_in_a_cycle_can_close_it(name):
    class Owner:
        def __del__(self):
            self.store.close()

    owner = Owner()
    owner.store, owner.itself = Store.open(name, create=True), owner
    del owner
    gc.collect()
    assert is_free(name)
