"""`tensorhop.stats()`. Each test is a program, so that the heap holds nothing else."""

import logging
import os
import resource
import signal

import numpy as np
import tensorhop
from support.heap_probes import KIB, MIB, status


def test_asking_makes_no_heap(programs):
    programs.run("stats:no_heap")


def test_bytes_follow_a_tensor_from_queue_to_receiver_to_nobody(programs):
    programs.run("stats:bytes_follow_a_tensor", env={"TENSORHOP_BUDGET": "64MiB"})


def test_channels_are_listed_while_they_live(programs):
    programs.run("stats:channels")


def test_a_wait_is_shown_while_it_lasts(programs):
    programs.run("stats:a_wait")


def test_shared_memory_counts_for_each_holder_and_the_dead_drop_out(programs):
    programs.run("stats:shared_memory")


def test_a_tensor_in_a_pipe_is_in_transit(programs):
    programs.run("stats:in_transit")


def test_device_memory_is_counted_apart(programs, fake_driver):
    programs.run("stats:device_memory", env=fake_driver)


def fork_with_no_copy_to_be_had():
    logged, queue = [], tensorhop.Queue()
    logging.getLogger("tensorhop").addFilter(logged.append)
    queue.put(np.ones(8 * MIB, "u1"))
    received = queue.get()
    assert tensorhop.stats().errors == ()
    os.closerange(3, 1024)
    resource.setrlimit(resource.RLIMIT_AS, (int(status("VmSize")) * KIB + 4 * MIB,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for _ in range(2):
        ending = os.waitpid(os.fork() or received.fill(7) or os._exit(0), 0)[1]
        assert os.waitstatus_to_exitcode(ending) == -signal.SIGSEGV and received.max() == 1
    (record,) = logged
    assert record.levelno == logging.ERROR
    assert "a forked child gets no copy" in record.getMessage()
    assert "ulimit -v" in record.getMessage()
    assert tensorhop.stats().errors == (record.getMessage(),)
    heaps = tensorhop.stats().heaps
    assert len(heaps) == 1


def test_an_error_that_no_call_can_raise_is_logged_once_and_listed(programs):
    programs.call(fork_with_no_copy_to_be_had)
