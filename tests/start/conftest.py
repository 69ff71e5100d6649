import os
import textwrap

import pytest
from support.command import RUN

PRELUDE = """
import gc, multiprocessing, os, sys, time

def is_warm():
    return gc.get_freeze_count() > 1000

def answer(pipe, function, args):
    pipe.send((is_warm(), function(*args)))

def ask(function, *args):
    "Whether the child started warm, and what the function returned in it."
    context = multiprocessing.get_context(sys.argv[1])
    here, there = context.Pipe()
    child = context.Process(target=answer, args=(there, function, args))
    child.start()
    there.close()
    result = here.recv()
    child.join()
    assert child.exitcode == 0, child.exitcode
    return result

def warm_up():
    assert [ask(int)[0] for _ in range(2)] == [False, True], verdict()

def verdict():
    return sys.modules["tensorhop._start.starter"].describe()
"""


@pytest.fixture
def script(programs, tmp_path):
    """Runs a program under `tensorhop run`. Every process runs `top`, and the parent `main`."""

    def run(main, top="import numpy", method="spawn", launcher=RUN, **options):
        # Newer Pythons preload the main module, and such a server needs no template.
        main = f"multiprocessing.set_forkserver_preload([])\n{textwrap.dedent(main)}"
        body = textwrap.indent(main, "    ")
        source = f"{PRELUDE}\n{textwrap.dedent(top)}\nif __name__ == '__main__':\n{body}"
        (path := tmp_path / "program.py").write_text(source)
        env = {"OPENBLAS_NUM_THREADS": "2", **options.pop("env", {})}
        if "PYTHONPATH" in env and "PYTHONPATH" in os.environ:
            env["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        return programs.run(str(path), method, launcher=launcher, env=env, **options)

    return run
