"""GNU OpenMP in workers that have too few cores between them."""

import os

import pytest

pytestmark = [
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core has no team"),
    pytest.mark.real_kernel,
]


def test_crowded_workers_park_a_team_and_keep_their_number_of_threads(programs):
    programs.run("crowded_openmp.py")


def test_parking_a_team_does_not_wait_for_a_thread_that_lists_the_libraries(programs):
    programs.run("crowded_openmp.py", "busy loader")


def test_a_wait_policy_of_the_users_stands(programs):
    programs.run("crowded_openmp.py", "own policy", env={"GOMP_SPINCOUNT": "20000"})
