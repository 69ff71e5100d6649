"""Every kind of CUDA tensor, of every framework; and pinned memory."""

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("queue", ["tensorhop.Queue()", "tensorhop.get_context().Queue()"])
def test_torch_layouts_and_dtypes(programs, queue):
    programs.run("torch_layouts.py", queue)


@pytest.mark.parametrize("framework", ["cupy", "jax", "numba"])
def test_an_array_arrives_as_the_type_that_was_sent(programs, framework):
    pytest.importorskip(framework)
    programs.run("framework_arrays.py", framework, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})


def test_cupy_streams_reversed_views_and_empty(programs):
    pytest.importorskip("cupy")
    programs.run("cupy_views.py")


def test_a_library_with_its_own_context_finds_it_current_again(programs):
    programs.run("own_context.py")


def test_pinned_memory_is_pinned_on_both_sides(programs):
    programs.run("pinned_memory.py")


def test_latest_gives_whole_versions_of_cuda_weights(programs):
    programs.run("latest_weights.py")


def test_overlapping_loans_and_a_view_from_before_a_move(programs):
    pytest.importorskip("cupy")
    programs.run("overlapping_loans.py", env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})


def test_neighbours_in_memory_arrive_right_within_an_allocation_and_across_two(programs):
    programs.run("neighbours.py")
