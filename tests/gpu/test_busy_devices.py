"""Closing a loan and unpinning wait for the device, so they are put off while it is busy."""

import pytest
from support.drivers import NEWER_FUNCTIONS


@pytest.fixture(params=["new", "old"])
def driver(request, old):
    return old if request.param == "old" else {}


@pytest.mark.parametrize("has_janitor", [False, True])
def test_a_loan_is_closed_only_when_the_device_is_idle(on_fake, driver, has_janitor):
    on_fake("busy_devices:small_loan", has_janitor, **driver)


def test_the_janitor_closes_a_large_one_anyway_and_holds_up_no_call(on_fake, driver):
    on_fake("busy_devices:large_loan_and_janitor", **driver)


def test_without_a_janitor_a_later_call_closes_it_but_not_with_the_gil(on_fake):
    on_fake("busy_devices:large_loan_and_no_janitor")


def test_a_stream_of_loans_does_not_pile_up_on_a_busy_device(on_fake):
    on_fake("busy_devices:stream_of_loans")


def test_a_loan_from_an_allocation_that_is_still_open_opens_nothing(on_fake):
    on_fake("busy_devices:parts_of_one_allocation")


def test_a_look_that_an_old_driver_has_yet_to_answer_slows_no_call(on_fake, old):
    on_fake("busy_devices:release_behind_a_look", **old)


def test_looks_on_an_old_driver_leave_room_for_releases(on_fake, old):
    on_fake("busy_devices:release_between_looks", **old)


def test_a_limit_on_bytes_holds_behind_a_look(on_fake, old):
    on_fake("busy_devices:limit_behind_another_wait", 1, "cuCtxSynchronize", 2, **old)


def test_a_limit_on_bytes_holds_behind_a_close(on_fake):
    on_fake("busy_devices:limit_behind_another_wait", 300, "cuIpcCloseMemHandle", 1)


def test_a_heap_that_is_short_gets_its_pinned_memory_back_from_a_busy_device(on_fake):
    on_fake("busy_devices:pinned_chunk_on_a_short_heap", TENSORHOP_BUDGET="64MiB")


def test_memory_is_unpinned_only_when_the_device_is_idle(on_fake, driver):
    on_fake("busy_devices:pinned_chunk", **driver)


def test_stats_leaves_nothing_to_do_during_a_capture_that_nobody_announces(on_fake):
    on_fake("busy_devices:capture_after_stats")


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("lacking", [(), NEWER_FUNCTIONS], ids=["new", "old"])
def test_no_call_waits_for_a_real_kernel(programs, real_without, lacking):
    programs.run("closing_behind_a_kernel.py", env=real_without(*lacking))
