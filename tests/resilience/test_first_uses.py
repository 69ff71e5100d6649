"""A child waits for ever for whatever another thread was setting up when it was forked.

The moments are too short to hit at will, so most of these look for what could be caught half done.
"""

import json
import shutil

import pytest
from support import DEADLINE

# Python 3.12 warns of a fork beside threads.
_QUIET = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}


@pytest.mark.skipif(not shutil.which("nm"), reason="it reads the library's symbols with nm")
def test_pyo3_has_no_cell_left_to_fill_after_the_import(programs):
    cells = json.loads(programs.run("first_uses:print_cells"))
    if cells is None:
        pytest.skip("the library has been stripped of its symbols")
    for known, state in (("PanicException", True), ("::__all__", True), ("Traceback", False)):
        assert {is_filled for name, is_filled in cells if known in name} == {state}, known
    allowed = (
        "PyTracebackMethods>::format",  # Only a panic's message needs these.
        "access::Calls as",  # These three are filled while the PyTorch adapter is imported.
        "storage::Offsets as",
        "storage::Resizing as",
    )
    empty = [name for name, is_filled in cells if not is_filled]
    assert [name for name in empty if not any(part in name for part in allowed)] == []


@pytest.mark.parametrize(
    "call",
    [
        "put",
        "path",
        "share",
        "freeze",
        "submit",
        "serve",
        "put_async",
        "get_async",
        "get_many_async",
        "latest_async",
    ],
)
def test_a_fork_waits_for_what_a_first_call_imports(programs, call, tmp_path):
    programs.run("first_uses:imports_delay_forks", call, tmp_path)


def test_a_fork_in_the_middle_of_an_import_that_asks_for_a_logger(programs):
    assert programs.run("first_uses:fork_during_an_import", env=_QUIET) == ""


def test_a_first_call_with_loggings_lock_does_not_deadlock_with_a_fork(programs):
    programs.run("first_uses:first_call_inside_loggings_lock")


def test_ctrl_c_in_an_import_leaves_forks_free(programs):
    programs.run("first_uses:interrupted_imports")


@pytest.mark.parametrize("library", ["numpy", "torch.multiprocessing.spawn", "cupy"])
def test_nothing_waits_for_a_library_that_is_half_imported(programs, tmp_path, library):
    """In a forked child that import never ends. In the parent, our actions come at its end."""
    folder = tmp_path / "libraries"
    for name in library.split("."):
        (folder := folder / name).mkdir(parents=True)
        (folder / "__init__.py").write_text(f"import {library}")
    (folder / "__init__.py").write_text("import __main__; __main__.pause()")
    programs.run_source(
        f"""
        import faulthandler, os, sys, threading
        sys.path.insert(0, {str(tmp_path / "libraries")!r})
        is_paused, may_go_on, seen = threading.Event(), threading.Event(), []
        def pause():
            is_paused.set()
            may_go_on.wait()
        (thread := threading.Thread(target=__import__, args=({library!r},), daemon=True)).start()
        assert is_paused.wait({DEADLINE})
        from tensorhop import _imports
        if (child := os.fork()) == 0:
            faulthandler.dump_traceback_later({DEADLINE}, exit=True)
            import tensorhop.multiprocessing as mp
            (queue := mp.Queue()).put(0)
            os._exit(queue.get())
        assert os.waitpid(child, 0)[1] == 0
        _imports.when_imported({library!r}, seen.append)
        assert not seen
        may_go_on.set()
        thread.join()
        assert seen == [sys.modules[{library!r}]]
    """,
        env={"PYTHONWARNINGS": "ignore"},
    )
