"""Memory is shared where it lies, and its lender gets it back when it asks."""

import pytest


def test_pages_are_lent_where_they_lie(on_fake):
    on_fake("loans_on_fake:pages")


def test_a_lender_of_pages_may_exit_stop_or_be_killed(on_fake):
    on_fake("loans_on_fake:lender_of_pages")


@pytest.mark.parametrize("kind", ["whole", "part", "beside"])
def test_a_dropped_loan_comes_back_when_it_is_called_in(on_fake, kind):
    on_fake("loans_on_fake:called_in", kind)


def test_calling_in_does_not_raise_for_want_of_descriptors(on_fake):
    on_fake("loans_on_fake:called_in_without_descriptors")


def test_only_a_library_that_keeps_addresses_stops_tensors_from_moving(on_fake, tmp_path):
    on_fake("loans_on_fake:beside_other_libraries", str(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("allocator", "outcome"),
    [("", "lent"), ("expandable_segments:True", "lent"), ("backend:cudaMallocAsync", "refused")],
)
def test_nothing_moves_from_under_a_graph(programs, allocator, outcome):
    programs.run("captured_weights.py", outcome, env={"PYTORCH_CUDA_ALLOC_CONF": allocator})


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_an_acknowledged_bucket_is_free_after_ipc_collect(programs, allocator):
    programs.run("weight_buckets.py", env={"PYTORCH_CUDA_ALLOC_CONF": allocator})
