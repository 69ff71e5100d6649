"""Threads, forks, signal handlers, destructors, stopped processes, exits and execs."""

import pytest


@pytest.fixture
def run(programs):
    """Runs a program, and returns its output."""

    def run(program, *args):
        env = {"TENSORHOP_BUDGET": "128MiB", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
        return programs.run(program, *args, env=env)

    return run


def test_threads_share_a_queue(run):
    run("awkward_hosts:threads_share_a_queue")


def test_threads_that_race_for_the_first_call_get_one_heap(run):
    run("awkward_hosts:threads_race_for_the_first_call")


def test_fork_while_other_threads_are_inside_put_and_get(run):
    run("awkward_hosts:fork_during_puts_and_gets")


def test_fork_while_another_thread_is_inside_the_first_put(run):
    run("awkward_hosts:fork_during_the_first_put")


def test_a_child_keeps_what_it_inherited_after_the_parent_lets_go(run):
    run("awkward_hosts:child_keeps_what_it_inherited")


def test_a_signal_handler_may_release_and_send_inside_any_call(run):
    run("awkward_hosts:handler_inside_any_call")


def test_a_signal_handler_may_send_inside_the_first_put(run):
    run("awkward_hosts:handler_inside_the_first_put")


def test_a_signal_handler_may_end_the_wait_that_it_interrupts(run):
    run("awkward_hosts:handler_ends_the_wait")


def test_signals_neither_shorten_nor_restart_a_timeout(run):
    run("awkward_hosts:signals_during_a_timeout")


def test_a_destructor_may_release_and_send_inside_any_call(run):
    run("awkward_hosts:destructor_inside_any_call")


def test_pickling_and_unpickling_may_use_the_same_queue(run):
    run("reentrant_pickling.py")


def test_a_tensor_that_changes_its_memory_during_a_put_is_not_read_after_it_is_freed(run):
    pytest.importorskip("torch")
    run("awkward_hosts:tensor_changes_during_a_put")


def test_ctrl_c_ends_every_wait_and_loses_nothing(run):
    run("awkward_hosts:ctrl_c_in_every_wait")


def test_ctrl_c_is_noticed_when_another_thread_takes_the_signal(run):
    run("awkward_hosts:ctrl_c_on_another_thread")


def test_ctrl_c_while_unpickling_leaves_the_message_in_the_queue(run):
    run("interrupted_unpickling.py")


def test_a_waiting_process_sleeps(run):
    run("awkward_hosts:waits_sleep")


def test_a_stopped_process_is_not_taken_for_dead(run):
    run("awkward_hosts:stopped_holder")


def test_a_stopped_waiter_does_not_keep_messages_from_others(run):
    run("awkward_hosts:stopped_waiter")


@pytest.mark.parametrize("ending", ["SIGCONT", "SIGKILL"])
def test_timeouts_and_ctrl_c_work_while_the_lock_s_owner_is_stopped(run, ending):
    run("awkward_hosts:stopped_lock_owner", ending)


def test_a_process_stopped_with_an_arena_s_lock_delays_only_what_lies_there(run):
    run("awkward_hosts:stopped_arena_owner")


def test_a_process_stopped_inside_one_queue_s_stream_does_not_hold_up_another(run):
    run("awkward_hosts:stopped_neighbour")


@pytest.mark.real_kernel  # gVisor sends SIGHUP if a child ends beside a stopped one.
def test_a_fork_goes_on_once_the_lock_s_stopped_owner_resumes(run):
    run("awkward_hosts:fork_under_a_stopped_lock_owner")


@pytest.mark.real_kernel  # gVisor sends SIGHUP if a child ends beside a stopped one.
def test_a_process_exits_while_the_lock_s_owner_is_stopped(run):
    run("awkward_hosts:exit_under_a_stopped_lock_owner")


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_shutdown_with_tensors_alive_and_threads_in_calls(run, framework):
    pytest.importorskip(framework)
    output = run("busy_shutdown.py", framework)
    assert output == "sum 100000\nlast 100000"


def test_a_child_that_closes_its_descriptors_keeps_its_tensors_and_queues(run):
    run("awkward_hosts:child_closes_its_descriptors")


def test_eventfds_that_a_child_opens_under_the_same_numbers_are_left_alone(run):
    run("awkward_hosts:child_reuses_numbers_for_eventfds")


def test_the_child_of_one_that_closed_its_descriptors_can_send_too(run):
    run("awkward_hosts:grandchild_without_descriptors")


def test_a_stray_write_to_a_closed_standard_stream_does_not_reach_the_heap(run):
    run("awkward_hosts:closed_standard_streams")


def test_an_exec_lets_go_of_everything(run):
    run("awkward_hosts:child_executes")


def test_a_grandchild_does_not_keep_its_dead_parent_s_memory(run):
    run("awkward_hosts:grandchild_outlives_its_parent")


def test_no_call_waits_for_the_loaders_lock(programs):
    programs.run("library_scan.py")
