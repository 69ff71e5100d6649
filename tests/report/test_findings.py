"""Each finding, on a program that has the fault and on one that has not."""

import pytest

CASES = {
    "waits_for_loader": (
        ("training.py", 1, 0.05, 0),
        ("training.py", 1, 0, 0.1),
        "num_workers|__getitem__",
    ),
    "too_many_threads": (("plain.py", "teams", 4), ("plain.py", "teams", 1), "OMP_NUM_THREADS=1"),
    "copied_dataset-spawn": (
        *(("plain.py", "dataset", "'spawn'", is_frozen) for is_frozen in (False, True)),
        "freeze",
    ),
    "copied_dataset-fork": (
        *(("plain.py", "dataset", "'fork'", is_frozen) for is_frozen in (False, True)),
        "freeze",
    ),
    "cuda_in_workers": (
        ("plain.py", "threads_named", "'cuda-EvtHandlr'"),
        ("plain.py", "threads_named", "'cuda00001400006'"),
        "on the CPU",
    ),
    "restarted_workers": (("plain.py", "restarts", 99), ("plain.py", "restarts", 1), "one pool"),
    "pickling": (("plain.py", "pickling", 10, 0.1), ("plain.py", "pickling", 10, 0), "Send arrays"),
    "killed_worker": (
        ("plain.py", "worker_ends", "'SIGKILL'"),
        ("plain.py", "parent_kills"),
        "memory runs out",
    ),
    "killed_worker-pool": (
        *(("plain.py", "pool_worker_ends", repr(name)) for name in ("SIGSEGV", "SIGHUP")),
        "PYTHONFAULTHANDLER",
    ),
}


def findings(report):
    return {it["id"]: it for it in report["findings"]}


@pytest.mark.parametrize("case", CASES)
def test_it_is_found_only_where_the_fault_is(report, case):
    (faulty, sound, remedies), name = CASES[case], case.partition("-")[0]
    env = {"CUDA_VISIBLE_DEVICES": ""}
    remedy = findings(report(*faulty, env=env))[name]["remedy"]
    assert any(words in remedy for words in remedies.split("|"))
    assert name not in findings(report(*sound, env=env))


def test_cold_starts_are_found_with_the_line_that_causes_them(report):
    found = findings(report("spawning.py", "spawn", env={"SLOW": "1"}))
    assert "spawning.py:7 calls sleep" in found["cold_starts"]["text"]
    assert "cold_starts" not in findings(report("spawning.py", "spawn"))


@pytest.mark.gpu
def test_real_cuda_contexts_are_found(report):
    assert "2 workers" in findings(report("cuda_workers.py", "cuda"))["cuda_in_workers"]["text"]
    assert "cuda_in_workers" not in findings(report("cuda_workers.py", "cpu"))
