import ctypes
from pathlib import Path

import pytest
from support.drivers import NEWER_FUNCTIONS, found_first, without
from support.heap_probes import mappings


@pytest.fixture
def on_fake(programs, fake_driver, tmp_path):
    """Runs a program, and returns its log of (pid, function, device)."""

    def run(program, *args, **environment):
        log = tmp_path / "driver.log"
        programs.run(program, *args, env={**fake_driver, "FAKE_CUDA_LOG": str(log), **environment})
        lines = log.read_text().splitlines()
        assert [line for line in lines if "VIOLATION" in line] == []
        return [tuple(line.split()[:3]) for line in lines]

    return run


@pytest.fixture(scope="session")
def old(fake_driver, tmp_path_factory):
    """The fake as driver 550."""
    folder, fake = tmp_path_factory.mktemp("old-driver"), fake_driver["LD_LIBRARY_PATH"]
    without(NEWER_FUNCTIONS, Path(fake, "libcuda.so.1"), folder)
    return {"LD_LIBRARY_PATH": f"{folder}:{fake}", "FAKE_CUDA_VERSION": "12040"}


@pytest.fixture
def real_without(tmp_path):
    """Gives the environment in which this machine's driver lacks some functions."""
    ctypes.CDLL("libcuda.so.1")
    (path,) = {line.split()[-1] for line in mappings() if "/libcuda.so" in line}

    def environment(*functions):
        without(functions, path, tmp_path)
        return found_first(tmp_path)

    return environment
