"""Libraries that run workers. `piped` is the share of the data that the parent read from pipes."""

import pytest
from support.command import RUN

pytestmark = pytest.mark.timeout(300)


def both(reports, *program):
    """The reports without tensorhop and with it, whose results must be the same."""
    plain, installed = reports(*program)["0"], reports(*program, launcher=RUN)["0"]
    assert installed["result"] == plain["result"]
    return plain, installed


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_gymnasium_with_pipes(reports, method):
    plain, installed = both(reports, "step_gymnasium.py", method, False)
    assert plain["piped"] >= 1 and installed["piped"] < 0.05


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_gymnasium_with_shared_memory(reports, method):
    plain, installed = both(reports, "step_gymnasium.py", method, True)
    assert installed["in_heap"] and not plain["in_heap"]


@pytest.mark.parametrize("method", ["default", "fork"])
def test_stable_baselines(reports, method):
    plain, installed = both(reports, "step_baselines.py", method)
    assert plain["piped"] >= 1 and installed["piped"] < 0.05


@pytest.mark.parametrize("backend", ["default", "multiprocessing"])
def test_joblib(reports, backend):
    """Its `multiprocessing` backend pickles for itself, and writes the bytes to a pipe."""
    plain, installed = both(reports, "map_joblib.py", backend)
    assert (plain["have_tensorhop"], installed["have_tensorhop"]) == ([False], [True])
    assert installed["piped"] < 0.05 if backend == "default" else installed["piped"] >= 1


def test_joblibs_results_are_what_its_own_reducers_make_of_them(reports):
    both(reports, "joblib_results.py")


def test_joblibs_workers_start_warm_and_are_as_real_ones(reports):
    plain, installed = both(reports, "start_joblib.py")
    assert plain["draws"] == installed["draws"] == 3
    assert installed["start"].startswith("warm") and "sklearn" in installed["start"]
