"""Kernels and sandboxes that lack something, played by a seccomp filter, and locked memory."""

import os

import pytest


@pytest.fixture
def run(programs):
    def run(program, *args):
        return programs.run(f"older_kernels:{program}", *args, env={"TENSORHOP_BUDGET": "128MiB"})

    return run


def test_a_large_allocation_ends_under_a_timer_that_restarts_it(run):
    run("allocate_under_a_timer")


def test_running_out_of_descriptors_is_explained_where_the_page_size_lies_in_a_file(run):
    run("run_out_of_descriptors")


def test_a_child_that_closed_its_descriptors_still_allocates(run):
    run("allocate_without_descriptors")


@pytest.mark.real_kernel
def test_growing_sizes_do_not_fill_a_heap_whose_pages_never_go_back(run):
    run("grow_without_giving_back")


def test_what_must_start_as_zeros_does_on_pages_that_never_went_back(run):
    run("reuse_dirty_pages")


@pytest.mark.real_kernel
def test_the_doctor_warns_that_pages_stay(run):
    run("ask_the_doctor")


def test_a_sandbox_without_ofd_locks_is_explained(run):
    run("do_without_locks")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may lock that much")
@pytest.mark.parametrize("program", ["lock_first", "lock_later", "lock_later_on_fault"])
@pytest.mark.real_kernel
def test_locked_memory_neither_fills_the_heap_nor_keeps_its_pages(run, program):
    run(program)
