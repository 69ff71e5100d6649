"""The report's figures, on programs whose true ones are known."""

import pytest
from support.command import RUN

from .conftest import PROGRAMS


def line_of(program, comment):
    lines = (PROGRAMS / program).read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {comment}")]
    return str(PROGRAMS / program), number


def waits(channel):
    return {(it["who"], it["for"]): it["seconds_each"] for it in channel["waits"]}


@pytest.mark.parametrize("method", ["'fork'", "'spawn'", "'forkserver'"])
def test_a_queue_is_known_by_its_line_in_every_process(report, method):
    found = report("plain.py", "stream", method, 0.05, 0)
    (queue,) = found["channels"]
    assert (queue["file"], queue["line"]) == line_of("plain.py", "the stream")
    assert queue["messages"] == 10 and 1_000_000 <= queue["bytes"] < 1_001_000
    assert len({use["pid"] for use in queue["uses"]}) == 2
    assert 0.45 < waits(queue)["plain.py", "produce to send"] < found["seconds"]
    assert waits(queue)["produce", "plain.py to receive"] < 0.2
    assert 0 < queue["pickling_and_copying_seconds"] < 0.2
    (workers,) = found["workers"]
    assert workers["started"] == workers["cold" if method == "'spawn'" else "forked"] == 1
    assert workers["starting_seconds"] > 0 and found["not_carried"] == []


def test_a_sender_waits_for_a_slow_receiver(report):
    (queue,) = report("plain.py", "stream", "'fork'", 0, 0.08)["channels"]
    assert waits(queue)["produce", "plain.py to receive"] > 0.5
    assert waits(queue)["plain.py", "produce to send"] < 0.25
    assert queue["pickling_and_copying_seconds"] < 0.2


def test_a_quick_stream_is_counted_exactly_and_its_time_is_estimated(report):
    found = report("plain.py", "quick_stream")
    (queue,), seconds = found["channels"], float(found["output"])
    assert queue["messages"] == queue["uses"][0]["received"]["messages"] == 200_000
    assert 0.02 * seconds < queue["pickling_and_copying_seconds"] < 1.5 * seconds


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *(("pool", way) for way in ("get", "callback", "join")),
        *(("executor", way) for way in ("result", "callback", "as_completed", "shutdown")),
    ],
)
def test_a_pool_s_caller_is_timed_however_it_waits(report, kind, way):
    found = report("plain.py", f"use_{kind}", repr(way))
    (pool,), (workers,) = found["channels"], found["workers"]
    for each in (pool, workers):
        assert (each["kind"], each["file"], each["line"]) == (
            kind,
            *line_of("plain.py", f"the {kind}"),
        )
    assert workers["forked"] == 2 and found["not_carried"] == []
    assert pool["messages"] == 16 and 3_200_000 <= pool["bytes"] < 3_300_000
    assert 0.25 < waits(pool)["plain.py", "workers"] < found["seconds"] - 0.3
    assert waits(pool)["workers", "tasks"] > 0.1


def test_a_service_s_callers_and_servers(report):
    (service,) = report("plain.py", "served")["channels"]
    assert service["messages"] == 6 and waits(service)["plain.py", "servers"] > 0.25


def test_tensorhop_s_own_channels(report):
    channels = {it["kind"]: it for it in report("plain.py", "own_channels")["channels"]}
    counts = {kind: it["messages"] for kind, it in channels.items()}
    assert counts == {"topic": 3, "latest": 3, "queue": 1}
    assert channels["queue"]["waits"][0]["seconds_each"] > 0.1


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_children_are_warm_but_for_the_first(report, method):
    (workers,) = report("spawning.py", method)["workers"]
    assert (workers["warm"], workers["cold"]) == (2, 1)
    assert "the first" in workers["cold_because"][0]["why"]
    assert workers["ending_seconds"] > 0


def test_the_children_of_a_fork_server_that_has_preloaded_are_forked(report):
    (workers,) = report("spawning.py", "forkserver", env={"PRELOAD": "numpy"})["workers"]
    assert workers["forked"] == 3


def test_a_changing_environment_is_named_as_the_cause(report):
    first, later = report("spawning.py", "spawn", "NUMBER")["workers"][0]["cold_because"]
    assert (first["workers"], later["workers"]) == (1, 2) and "environment" in later["why"]


def test_what_is_not_carried_is_listed(report):
    queue, memory, python = report("plain.py", "not_carried")["not_carried"]
    assert (queue["file"], queue["line"]) == line_of("plain.py", "the standard queue")
    assert memory["what"] == "SharedMemory" and "time.sleep(1.2)" in python["what"]


def test_standing_aside_is_explained(report):
    found = report("plain.py", "stream", "'fork'", 0, 0, prefix=["prlimit", "--fsize=50000000"])
    assert found["channels"] == [] and "ulimit -f" in found["not_carried"][0]["why"]


def test_a_pool_that_stays_the_standard_one_is_listed(report):
    found = report("plain.py", "changed_pool")["not_carried"][0]
    assert found["what"] == "a standard pool" and "pool.Pool.imap" in found["why"]


def test_every_rank_s_loader_is_covered(programs, finish, tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    launcher = (*RUN, f"--report={tmp_path / 'report.json'}", *torchrun)
    found = finish(programs.start("training.py", 1, 0.05, 0.02, launcher=launcher))
    epochs = sum(int(it.split()[0]) for it in found["output"].split("epochs")[1:])
    (loader,), (workers,) = found["channels"], found["workers"]
    assert found["ranks"] == [0, 1] and workers["started"] == epochs
    assert (loader["file"], loader["line"]) == line_of("training.py", "the loader")
    assert (workers["kind"], workers["line"]) == ("loader", loader["line"])
    assert loader["messages"] == 10 * epochs and 2000 <= loader["bytes"] / (10 * epochs) < 2200
    shares = loader["waits"][0]["share_by_rank"]
    assert shares["1"] > 2 * shares["0"]


def test_a_loader_s_batches_are_timed_apart_from_each_epoch_s_first(report):
    found = report("training.py", 0, 0.02, 0)
    (loader,), epochs = found["channels"], int(found["output"].split()[1])
    assert (loader["messages"], loader["epochs"]) == (10 * epochs, epochs)
    first = waits(loader)["the loop", "epochs to start and end"]
    assert 0.04 * epochs < first < waits(loader)["the loop", "batches"] > 0.36 * epochs


def test_nothing_of_it_is_loaded_without_the_option(programs):
    source = """
        import multiprocessing, sys
        (queue := multiprocessing.Queue()).put(1)
        print([name for name in sys.modules if name.startswith("tensorhop._report")])
    """
    assert programs.run_source(source, launcher=RUN) == "[]\n"
