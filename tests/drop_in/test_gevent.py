"""Under gevent, a wait for a message lets the other greenlets run."""

import pytest

pytest.importorskip("gevent")


@pytest.mark.parametrize("first", ["gevent", "tensorhop"])
def test_another_greenlet_sends_what_is_awaited(programs, first):
    programs.run("greenlet_sends.py", first)


def test_executors_pools_and_spawn_work(programs):
    programs.run("gevent_pools.py")


def test_importing_gevent_without_patching_leaves_get_native(programs):
    programs.run("gevent_unpatched.py")


def test_a_pipe_blocks_only_if_the_standard_one_does(programs):
    source = """
        from gevent import monkey
        monkey.patch_all()
        import multiprocessing, os, tensorhop.multiprocessing
        for module in (multiprocessing, tensorhop.multiprocessing):
            ends = module.Pipe()
            print(os.get_blocking(ends[0].fileno()))
    """
    standard, ours = programs.run_source(source).split()
    assert ours == standard


def test_a_new_worker_does_not_go_on_with_its_owners_greenlets(programs):
    source = """
        from gevent import monkey
        monkey.patch_all()
        import os, time, tensorhop
        def work(number):
            os.write(1, b"%d " % number), time.sleep(0.02)
        def items():
            for number in range(10):
                time.sleep(0.02)
                yield number
        with tensorhop.get_context("fork").Pool(2, maxtasksperchild=2) as pool:
            assert len(list(pool.imap(work, items()))) == 10
    """
    assert sorted(map(int, programs.run_source(source).split())) == [*range(10)]


def test_a_child_does_not_send_its_parents_backlog_again(programs):
    source = """
        from gevent import monkey
        monkey.patch_all()
        import time, tensorhop
        from support import DEADLINE, finish
        context = tensorhop.get_context("fork")
        queue = context.Queue()
        for number in range(8):
            queue.put((number, bytes(200_000)))
        (child := context.Process(target=time.sleep, args=(1,))).start()
        assert [queue.get(timeout=DEADLINE)[0] for _ in range(8)] == [*range(8)]
        finish(child)
        assert queue.empty()
    """
    programs.run_source(source, env={"TENSORHOP_BUDGET": "4MiB"})
