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
