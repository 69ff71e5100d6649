"""To limits, forks, devices and daemons, tensorhop's memory is like any other."""

import resource
import shutil
from pathlib import Path

import pytest
from support.devices import has_io_uring, with_a_registration_cache
from support.heap_probes import KIB, MIB


@pytest.fixture
def run(programs):
    def run(program, *args, **env):
        env = {"OPENBLAS_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore", **env}
        return programs.run(f"ordinary_memory:{program}", *args, env=env)

    return run


@pytest.mark.parametrize("is_limited", [False, True])
@pytest.mark.real_kernel
def test_a_lock_and_a_small_queue_take_little_address_space(run, is_limited):
    run("small_things_map_little", is_limited)


@pytest.mark.parametrize("size", [40 * KIB, MIB, 20 * MIB])
def test_a_backlog_may_be_larger_than_either_side_s_address_space(run, size):
    # glibc would reserve 64 MiB for the janitor's thread, and twice that for a moment.
    run("backlog_beyond_the_address_space", size, MALLOC_ARENA_MAX="1")


@pytest.mark.parametrize("size", [100 * KIB, 5 * MIB])
def test_so_may_a_store(run, size):
    run("store_beyond_the_address_space", size)


def test_so_may_the_calls_that_wait_for_a_server(run):
    run("tasks_beyond_the_address_space")


@pytest.mark.parametrize("count", [1, 2])
def test_a_message_that_cannot_be_mapped_stays_first_in_its_queue(run, count):
    run("message_waits_for_address_space", count)


@pytest.mark.real_kernel
def test_address_space_comes_back_and_is_not_handed_down(run):
    run("address_space_comes_back")


@pytest.mark.real_kernel
def test_kept_values_count_for_their_own_size_against_the_data_limit(run):
    run("kept_values_count_for_their_size")


@pytest.mark.parametrize(
    ("size", "is_old_kernel"), [(20 * KIB, False), (64 * MIB, False), (MIB, True)]
)
@pytest.mark.real_kernel
def test_a_copy_that_is_written_after_a_fork_is_held_once(run, size, is_old_kernel):
    run("held_once_after_a_fork", size, is_old_kernel)


@pytest.mark.real_kernel
def test_copies_that_are_kept_between_forks_show_their_own_size(run):
    run("kept_between_forks")


@pytest.mark.real_kernel
def test_a_core_dump_has_the_tensors(run, tmp_path):
    pattern = Path("/proc/sys/kernel/core_pattern").read_text()
    if "/" in pattern or resource.getrlimit(resource.RLIMIT_CORE)[1] != resource.RLIM_INFINITY:
        pytest.skip("this machine writes no core file in the working folder")
    (folder := tmp_path / "cores").mkdir()
    run("core_dumps", str(folder))


def test_a_fork_loses_no_write_of_another_thread(run):
    run("writer_beside_a_fork")


@pytest.mark.parametrize(
    "obstacle", ["closed descriptors", "ulimit -d", "ulimit -v", "ulimit -d and -v"]
)
@pytest.mark.real_kernel
def test_a_copy_stays_private_when_it_cannot_be_mapped_again(run, obstacle):
    run("private_despite", obstacle)


@pytest.mark.skipif(not has_io_uring(), reason="io_uring is turned off")
@pytest.mark.real_kernel
@pytest.mark.parametrize("program", ["pinned_by_the_kernel", "pinned_with_no_descriptor_to_ask"])
def test_pages_that_the_kernel_has_pinned_stay_the_parent_s(run, program):
    run(program)


@pytest.mark.real_kernel
def test_so_do_all_pages_while_direct_io_may_be_under_way(run):
    run("open_for_direct_io")


@pytest.mark.real_kernel
def test_pages_that_are_registered_with_cuda_stay_the_parent_s(run, fake_driver):
    run("registered_with_cuda", **fake_driver)


@pytest.mark.skipif(not shutil.which("cc"), reason="the cache is written in C")
@pytest.mark.parametrize(
    ("size", "route"),
    [(8 * KIB, "copy"), (MIB, "copy"), (8 * KIB, "shared"), (MIB, "shared"), (MIB, "store")],
)
def test_a_registration_cache_is_told_before_an_address_gets_new_pages(run, tmp_path, size, route):
    cache = with_a_registration_cache(tmp_path)
    run("registration_cache", size, route, TENSORHOP_BUDGET="128MiB", **cache)


def test_a_process_without_descriptors_never_takes_the_living_for_dead(run):
    run("daemon_spares_the_living")


@pytest.mark.real_kernel
def test_the_workers_of_a_daemon_use_what_it_inherited_and_may_be_killed(run):
    run("daemon_s_workers")


@pytest.mark.real_kernel
def test_a_daemon_s_fork_that_fails_keeps_nothing(run):
    run("daemon_s_fork_fails")


@pytest.mark.real_kernel
def test_time_spent_stopped_does_not_count_towards_giving_up_on_memory(run):
    run("stopped_while_waiting_for_memory", TENSORHOP_BUDGET="128MiB")
