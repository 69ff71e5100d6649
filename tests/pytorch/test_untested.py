"""Builds of PyTorch that the tests have not run on."""

import re

import pytest
import torch
from support import ROOT, TESTS


def pass_for_a_nightly_build():
    torch.__version__ = "2.99.0.dev1"
    from tensorhop._torch import private as torch_private

    assert torch_private.OFFSETS is None
    return torch_private


def run_the_usual_tests():
    pass_for_a_nightly_build()
    chosen = [
        "drop_in/test_sharing.py::test_resizing_works_and_harms_no_other_process",
        "drop_in/test_sharing.py::test_a_grown_tensor_is_private_until_it_is_sent_again",
        "drop_in/test_sharing.py::test_a_refusal_reaches_the_sender_and_spoils_nothing",
        "drop_in/test_sharing.py::test_an_export_from_before_the_move_does_not_dangle",
        "drop_in/test_sharing.py::test_a_storage_that_comes_back_is_the_same_storage",
        "drop_in/test_kinds.py::test_each_kind_goes_alone",
        "drop_in/test_aliases.py::test_a_tensor_on_such_an_array_is_moved_away_when_it_is_sent",
    ]
    paths = [str(TESTS / name) for name in chosen]
    assert pytest.main(["-q", "-p", "no:cacheprovider", *paths]) == 0


def test_it_works_with_pytorchs_own_calls(programs):
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("this PyTorch has no call that moves a storage")
    programs.call(run_the_usual_tests)


def run_the_races():
    pass_for_a_nightly_build()
    from pytorch import test_races

    test_races.change_at_every_call()


def test_a_change_during_a_send_is_safe_there_too(programs):
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("this PyTorch has no call that moves a storage")
    programs.call(run_the_races, env={"MALLOC_MMAP_THRESHOLD_": "262144", "OMP_NUM_THREADS": "1"})


def do_without_moving():
    pass_for_a_nightly_build()._swap_data_ptr = None
    import tensorhop
    from support.routes import by_pipe, by_queue

    queue = tensorhop.Queue()
    queue.put([torch.zeros(4) for _ in range(3)])
    latest = tensorhop.Latest()
    latest.publish([torch.zeros(4) for _ in range(3)])
    shared = [tensorhop.empty(4, torch.float32).zero_() for _ in range(3)]
    growths = [
        lambda tensor: tensor.resize_(64),
        lambda tensor: torch.add(torch.ones(128), 1, out=tensor.resize_(0)),
        lambda tensor: tensor.set_(tensor.untyped_storage(), 0, (256,)),
    ]
    for tensors in queue.get(), latest.get()[1], shared:
        for grow, tensor in zip(growths, tensors, strict=True):
            assert tensor.tolist() == [0] * 4, "a neighbour has reached it"
            assert grow(tensor).fill_(1).nbytes <= tensor.untyped_storage().nbytes()

    shrunk = torch.ones(1 << 22)
    shrunk.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="resized"):
        queue.put(shrunk)
    with pytest.raises(tensorhop.TensorhopError, match="cannot move a tensor"):
        tensorhop.share(torch.ones(1))

    # The drop-in leaves sharing to PyTorch.
    for route in by_queue, by_pipe:
        tensor = torch.zeros(2)
        route(lambda sent: sent.add_(1).tolist(), tensor)
        assert tensor.tolist() == [1, 1]
    assert torch.zeros(2).share_memory_().is_shared()


def test_it_is_safe_where_no_call_moves_a_storage(programs):
    programs.call(do_without_moving)


def ask_the_doctor():
    pass_for_a_nightly_build()
    from tensorhop._cli import probes

    status, detail = probes.framework("torch", "torch")
    assert status == "warning" and "through PyTorch's own calls" in detail


def test_the_doctor_says_so(programs):
    programs.call(ask_the_doctor)


def test_the_fast_path_is_on_for_the_versions_that_the_tests_run_on():
    from tensorhop._torch import private as torch_private
    from tensorhop._torch import versions

    listed = re.search(r"^TORCH_VERSIONS := (.*)$", (ROOT / "Makefile").read_text(), re.MULTILINE)
    pinned = re.search(r"^torch==(\S+)", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)
    minors = {int(version.split(".")[1]) for version in (*listed[1].split(), pinned[1])}
    assert minors == set(range(versions.OLDEST[1], versions.NEWEST[1] + 1))
    assert (torch_private.OFFSETS is not None) == versions.is_tested(torch)


def test_the_trial_touches_nothing_past_the_fields_that_it_looks_for(monkeypatch):
    from tensorhop._torch import private

    tried, is_flag = [], private._is_resizable_flag
    monkeypatch.setattr(
        private, "_is_resizable_flag", lambda it, at: tried.append(at) or is_flag(it, at)
    )
    assert private._find_resizing().resizable == max(tried)


def share_as_another_build():
    torch.__version__ = ".".join(torch.__version__.split(".")[:2]) + ".0a0+5228986c39.nv25.06"
    import tensorhop
    from tensorhop._torch import private, versions

    assert (private.OFFSETS is not None) == versions.is_tested(torch)
    assert tensorhop.is_shared(tensorhop.share(torch.ones(1)))


def test_only_the_minor_version_counts(programs):
    programs.call(share_as_another_build)


def change_the_storages():
    torch.UntypedStorage.resizable = lambda self: True
    import tensorhop

    queue = tensorhop.Queue()
    queue.put(torch.ones(4))
    assert queue.get().tolist() == [1] * 4
    with pytest.raises(tensorhop.TensorhopError, match="changed too much"):
        tensorhop.empty(4, torch.float32)


def test_where_no_storage_can_be_made_to_grow_tensors_are_left_to_pytorch(programs):
    programs.call(change_the_storages)
