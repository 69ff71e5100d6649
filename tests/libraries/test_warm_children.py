"""Vets the libraries that a template may import, by comparing warm children with real ones."""

import json
import re

import pytest
from support.command import RUN
from tensorhop._start import libraries

# What is known to differ, and why that does no harm.
EXCUSED = re.compile(
    r"""
    # Stack traces, and caches of the files that they name.
    ^inspect:|^linecache:|:_queued_calls\.
    # tensorhop's own modules come earlier.
    | ^sys:path_importer_cache|^sys:meta_path
    # These notice a new pid by themselves.
    | \._pid$|\._latest$|\._lastpid$|\._rng_pid$|:_FORK_STATE\.process_identity
    # What is left of a loop or of a trial, and a date for the comments of generated code.
    | ^scipy\.sparse\._data:name$|^joblib\._multiprocessing_helpers:name$|^numpy\.f2py\.rules:
    # A hash seed is not enough to order these, which come from sets of objects.
    | :banned_attrs\.
    """,
    re.VERBOSE,
)


@pytest.mark.timeout(900)
def test_warm_children_are_as_real_ones(programs, tmp_path):
    # Warm children share a hash seed. So must the real ones, or every set would differ.
    env = {"PYTHONHASHSEED": "1", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    program = programs.start("vet_children.py", tmp_path, launcher=RUN, env=env)
    output, _ = program.communicate(timeout=800)
    assert program.returncode == 0, output
    found = json.loads((tmp_path / "children.json").read_text())
    assert found["verdict"] == f"warm, with {', '.join(libraries.HEAVY)}"
    children = found["reports"]
    assert [child["is_warm"] for child in children] == [False, False, True, True]
    assert set(libraries.LIGHT) <= set(children[3]["modules"])
    assert all(child["work"] == children[0]["work"] for child in children)
    ours = {name for child in children for name in child["modules"] if "tensorhop" in name}
    assert set(children[0]["modules"]) - ours == set(children[3]["modules"]) - ours

    real, other_real, warm, other_warm = (child["values"] for child in children)
    paths = [path for path in real if path in other_real and not EXCUSED.search(path)]
    drawn = [path for path in paths if real[path] != other_real[path]]
    assert len(paths) > 100_000 and "numpy.random.mtrand:_rand" in drawn
    shared = [path for path in drawn if warm.get(path) == other_warm.get(path)]
    changed = [path for path in paths if real[path] == other_real[path] != warm.get(path)]
    assert (shared, changed) == ([], [])
