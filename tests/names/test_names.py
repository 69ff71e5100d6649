"""Names, between programs that are not each other's children."""

import contextlib
import fcntl
import os
import secrets
import signal
import socket
import subprocess
import threading

import numpy as np
import pytest
import tensorhop
from support import DEADLINE, finish, wait_until
from support.heap_probes import interrupt, started

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(params=["abstract", "path"])
def name(request, tmp_path):
    return secrets.token_hex(8) if request.param == "abstract" else str(tmp_path / "queue")


def ready(program):
    assert program.stdout.readline() == "ready\n"
    return program


def address(name):
    return name if "/" in name else f"\0tensorhop/{os.geteuid()}/{name}"


def test_a_name_in_use_is_an_error_until_it_is_closed(programs, name):
    holder = ready(programs.start("name_holder.py", name))
    for kind in (tensorhop.Queue, tensorhop.Latest):
        with pytest.raises(FileExistsError, match=r"in use.*open it"):
            kind(name=name)
    opened = tensorhop.Queue.open(name, DEADLINE)
    assert (opened.maxsize, opened.get_nowait()) == (3, "hello")
    holder.communicate("\n", DEADLINE)
    assert holder.returncode == 0 and not os.path.exists(name)
    tensorhop.Queue(name=name).close()
    tensorhop.Queue(name=name)
    with pytest.raises(TimeoutError):
        tensorhop.Queue.open(name, 0)
    assert not os.path.exists(name)


def test_a_name_that_this_process_holds_is_said_to_be_its_own(name):
    def take(remedy):
        with pytest.raises(FileExistsError, match=remedy):
            tensorhop.Latest(name=name)

    holder = tensorhop.Queue(name=name)
    take("this very process.*close that one")
    finish(started(take, "open it"))
    holder.close()
    tensorhop.Latest(name=name).close()


def test_a_dead_holder_s_name_is_free_at_once_though_its_child_lives(programs, name):
    holder = ready(programs.start("name_holder.py", name, "fork"))
    old = tensorhop.Queue.open(name, DEADLINE)
    holder.kill()
    holder.wait()
    os.killpg(holder.pid, 0)
    with pytest.raises(TimeoutError, match="nobody offered"):
        tensorhop.Queue.open(name, 0)
    new = tensorhop.Queue(name=name)
    assert tensorhop.Queue.open(name, DEADLINE).empty() and new.empty()
    assert old.get_nowait() == "hello"


def test_a_forked_child_s_exit_leaves_the_name(programs, name):
    programs.run("forked_child_exits.py", name)


def test_open_waits_for_a_name(programs, name):
    if "/" in name:
        name += "/in-a-folder-that-comes-later"
    ready(programs.start("named_peers:wait_for", name))
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    assert tensorhop.Queue(name=name).get(timeout=DEADLINE) == "found"


def test_ctrl_c_ends_the_wait_for_a_name(programs, name):
    assert programs.run("named_peers:interrupt_the_wait_for", name) == "interrupted\n"


def test_silent_clients_block_nobody(programs, name):
    ready(programs.start("name_holder.py", name))
    with contextlib.ExitStack() as stack:
        for number in range(40):
            client = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            client.connect(address(name))
            if number % 2:
                client.close()
        assert tensorhop.Queue.open(name, DEADLINE).get_nowait() == "hello"


def test_a_stopped_holder_does_not_hold_open_past_its_timeout(programs, name):
    holder = ready(programs.start("name_holder.py", name))
    os.kill(holder.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, holder.pid, os.WSTOPPED)
    with pytest.raises(TimeoutError):
        tensorhop.Queue.open(name, 0.01)


def test_of_those_who_race_for_a_dead_holder_s_name_one_wins(programs, name):
    holder = ready(programs.start("name_holder.py", name))
    holder.kill()
    holder.wait()
    winners, barrier = [], threading.Barrier(8)

    def race():
        barrier.wait()
        with contextlib.suppress(FileExistsError):
            winners.append(tensorhop.Queue(name=name))

    threads = [threading.Thread(target=race) for _ in range(barrier.parties)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(winners) == 1


@needs_root
def test_the_holder_refuses_another_user(programs):
    name = secrets.token_hex(8)
    ready(programs.start("name_holder.py", name))
    assert programs.run("client_of_two_users.py", address(name)[1:]).split() == ["True", "False"]


@needs_root
def test_open_refuses_another_user(programs, tmp_path):
    tmp_path.chmod(0o777)
    ready(programs.start("named_peers:hold_as_another_user", tmp_path / "queue"))
    with pytest.raises(ValueError, match="belongs to another user"):
        tensorhop.Queue.open(tmp_path / "queue", DEADLINE)


@needs_root
def test_a_path_joins_containers_that_share_a_folder(programs, tmp_path):
    unshare = ["unshare", "--mount", "--pid", "--net", "--ipc", "--fork", "--mount-proc"]
    if subprocess.call([*unshare, "true"]):
        pytest.skip("cannot make namespaces")
    outside, inside = tmp_path / "outside", tmp_path / "inside"
    outside.mkdir()
    inside.mkdir()
    abstract = secrets.token_hex(8)
    queue, unseen = tensorhop.Queue(name=outside / "queue"), tensorhop.Queue(name=abstract)
    ours = tensorhop.share(np.zeros(4))
    queue.put(ours)
    programs.run("named_peers:in_a_container", outside, inside, abstract, prefix=unshare)
    assert ours.tolist() == [7] * 4 and queue.get_nowait().tolist() == [0, 1, 2]
    assert unseen.empty()


def test_shared_tensors_go_both_ways_and_outlive_a_killed_peer(programs, name):
    requests, ours = tensorhop.Queue(name=name), tensorhop.share(np.zeros(1000))
    peer = programs.start("named_peers:share_both_ways", name)
    requests.put(ours)
    returned, theirs = tensorhop.Queue.open(name + "-answers", DEADLINE).get(timeout=DEADLINE)
    assert np.shares_memory(returned, ours) and (ours == 1).all()
    ours += 1
    theirs += 1
    requests.put("written")
    ready(peer).kill()
    peer.wait()
    del theirs
    tensorhop.stats()
    assert (requests.get_nowait() == 6).all()


def test_a_killed_client_tears_nothing_and_its_memory_returns(programs):
    name = secrets.token_hex(8)
    queue = tensorhop.Queue(4, name=name)
    before = tensorhop.stats().used_bytes
    client = programs.start("named_peers:send_for_ever", name)
    for number in range(20):
        assert (queue.get(timeout=DEADLINE) == number).all()
    client.kill()
    client.wait()
    while not queue.empty():
        number += 1
        assert (queue.get_nowait() == number).all()
    wait_until(lambda: tensorhop.stats().used_bytes < before + (1 << 20))


def test_an_exit_handler_can_use_a_named_queue(programs):
    assert programs.run("exit_handler.py", secrets.token_hex(8)) == "0\n"


def test_a_name_is_opened_as_what_it_is(name):
    latest = tensorhop.Latest(name=name)
    with pytest.raises(ValueError, match="is a Latest, not a Queue"):
        tensorhop.Queue.open(name, DEADLINE)
    latest.publish("value")
    assert tensorhop.Latest.open(name, DEADLINE).get() == (1, "value")


@pytest.mark.parametrize("bad", ["", "x" * 81, "a\0b", "folder/"])
def test_bad_names(bad):
    with pytest.raises(ValueError, match="cannot be a name"):
        tensorhop.Queue(name=bad)
    with pytest.raises(ValueError, match="cannot be a name"):
        tensorhop.Queue.open(bad)


def test_paths(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        tensorhop.Queue(name=tmp_path / "missing" / "queue")
    (tmp_path / "file").write_text("precious")
    with pytest.raises(FileExistsError):
        tensorhop.Queue(name=tmp_path / "file")
    assert (tmp_path / "file").read_text() == "precious"
    deep = tmp_path / ("x" * 200)
    deep.mkdir()
    queue = tensorhop.Queue(name=deep / "queue")
    tensorhop.Queue.open(deep / "queue", DEADLINE).put(1)
    assert queue.get_nowait() == 1


def create_and_open(path):
    queue = tensorhop.Queue(name=path)
    tensorhop.Queue.open(path, DEADLINE).put(1)
    assert queue.get() == 1


@pytest.mark.parametrize("kind", [fcntl.LOCK_SH, fcntl.LOCK_EX])
def test_a_folder_that_somebody_has_locked_takes_names(programs, tmp_path, kind):
    (folder := tmp_path / "locked").mkdir()
    fcntl.flock(fd := os.open(folder, os.O_RDONLY), kind)
    programs.call(create_and_open, str(folder / "frames"))
    os.close(fd)
    assert list(folder.iterdir()) == []


def test_a_program_that_is_stopped_while_it_takes_a_name_freezes_nobody(tmp_path):
    path = tmp_path / "frames"
    with open(tmp_path / ".frames.tensorhop-lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # That takes another thread, so it also shows that the wait lets others run.
        interrupt(lambda: tensorhop.Queue(name=path))
        with pytest.raises(FileExistsError):
            tensorhop.Queue(name=path)
    tensorhop.Queue(name=path).close()
    assert list(tmp_path.iterdir()) == []


def test_a_named_pipe_in_a_folder_s_place_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(NotADirectoryError):
        tensorhop.Queue(name=tmp_path / "pipe/frames")
