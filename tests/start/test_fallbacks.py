"""A child that no template suits is really spawned, and what its modules do happens just once."""

import sys

import pytest

HUGE_PAGES = """
import numpy
def huge_pages(): return int(numpy._core.multiarray._get_madvise_hugepage())
"""
NUMBER = "int(multiprocessing.current_process().name.partition('-')[2] or 0)"


def test_settings_before_an_import_are_repeated_in_the_template(script):
    top = """
import warnings
os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"
warnings.simplefilter("error", UserWarning)
"""
    main = "warm_up(); assert ask(huge_pages) == (True, 0)"
    script(main, top + HUGE_PAGES, env={"NUMPY_MADVISE_HUGEPAGE": "1"})


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_children_that_differ_in_a_setting(script, method):
    top = f"os.environ['NUMPY_MADVISE_HUGEPAGE'] = str(int({NUMBER} == 3))"
    main = "assert [ask(huge_pages) for _ in range(4)] == [(0, 0), (1, 0), (0, 1), (0, 0)]"
    script(main, top + HUGE_PAGES, method)


@pytest.mark.parametrize(
    "effect",
    [
        "print('once', flush=True)",
        "os.write(1, b'once\\n')",
        "open('/dev/stdout', 'w').write('once\\n')",
        "os.system('echo once')",
    ],
)
def test_an_effect_before_a_fallback_happens_once(script, effect):
    top = f"if {NUMBER} == 2:\n    {effect}\n    os.environ['DIFFERENT'] = '1'\nimport numpy"
    assert script("assert not ask(int)[0] and not ask(int)[0]", top) == "once\n"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("time.monotonic = time.time", "the module time"),
        ("import pathlib; pathlib.PurePath.suffix = 'x'", "the module pathlib"),
        ("import logging; logging.basicConfig()", "logging"),
        ("import random; random.seed(0)", "calls seed"),
        ("sys.modules['runpy'] = type(sys)('stub')", "sys.modules['runpy']"),
    ],
)
def test_a_change_that_a_library_could_notice(script, change, reason):
    top = f"if __name__ != '__main__':\n    {change}\nimport numpy"
    main = f"assert not ask(int)[0] and not ask(int)[0] and {reason!r} in verdict(), verdict()"
    script(main, top)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="it has no InterpreterPoolExecutor")
def test_other_interpreters_are_not_watched(script):
    top = """
import numpy
from concurrent.futures import InterpreterPoolExecutor
with InterpreterPoolExecutor(3) as pool:
    list(pool.map(exec, ["for i in range(100_000): id(i)"] * 3))
"""
    script("assert ask(int)[1] == ask(int)[1] == 0", top)


def test_a_lazy_attribute_is_no_change_and_hides_none(script):
    top = "from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor\nimport numpy"
    script("warm_up()", top)
    top = "import concurrent.futures as it\nit.wait = None\nit.ThreadPoolExecutor\nimport numpy"
    script("assert not ask(int)[0] and not ask(int)[0] and 'concurrent' in verdict()", top)


def test_a_child_that_does_not_import_the_library(script):
    top = f"if {NUMBER} < 3: import numpy\ndef has_numpy(): return 'numpy' in sys.modules"
    script("warm_up(); assert ask(has_numpy) == (False, False)", top)


def test_a_file_that_comes_to_shadow_the_library(script, tmp_path):
    main = f"""
    warm_up()
    open("{tmp_path}/numpy.py", "w").write("print('own numpy')")
    assert not ask(int)[0] and not ask(int)[0]
    """
    assert script(main) == "own numpy\n" * 2


def test_a_sitecustomize_runs_in_each_child(script, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os; PID = os.getpid()")
    top = "import numpy, sitecustomize\ndef is_own(): return sitecustomize.PID == os.getpid()"
    main = "assert [ask(is_own) for _ in range(2)] == [(False, True)] * 2"
    script(main, top, env={"PYTHONPATH": str(tmp_path / "site")})


def test_a_profiler_that_the_main_module_sets(script):
    top = "sys.setprofile(lambda *_: None)\nimport numpy\ndef has(): return bool(sys.getprofile())"
    script("assert [ask(has) for _ in range(2)] == [(False, True)] * 2", top)


def test_the_programs_own_module_with_a_standard_name(script, tmp_path):
    (tmp_path / "string.py").write_text("OWN = 1")
    top = "import numpy, string\ndef own(): return string.OWN"
    script("assert [ask(own) for _ in range(2)] == [(False, 1)] * 2", top)


def test_the_programs_own_module_in_place_of_a_standard_extension(script, tmp_path):
    (tmp_path / "resource.py").write_text("")
    script("assert [ask(abs, -1)[1] for _ in range(2)] == [1, 1]")


def test_a_limit_on_the_size_of_files(script):
    main = """
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    assert not ask(int)[0] and not ask(int)[0]
    assert not sys.modules["tensorhop._start.starter"]._groups[-1].template
    """
    script(main)


@pytest.fixture
def library(tmp_path):
    """Installs a package with this source under a vetted name, and returns the environment."""

    def install(source):
        (folder := tmp_path / "site-packages").mkdir()
        (folder / "gymnasium.py").write_text(source)
        return {"PYTHONPATH": str(folder), "TMPDIR": str(tmp_path)}

    return install


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import os; PID = os.getpid()", "asks for the pid"),
        ("import uuid; ID = uuid.uuid4()", "random bytes"),
        ("import random; X = random.random()", "draws random numbers"),
        ("import numpy.random; numpy.random.seed(0)", "seeds a generator"),
        ("FILE = open(__file__)", "leaves a file open"),
        ("import tempfile; FOLDER = tempfile.mkdtemp()", "temporary"),
        ("import _thread, time; _thread.start_new_thread(time.sleep, (99,))", "leaves a thread"),
    ],
)
def test_an_import_that_cannot_be_shared_is_left_to_each_child(script, library, source, reason):
    main = f"warm_up(); assert 'with numpy;' in verdict() and {reason!r} in verdict(), verdict()"
    script(main, "import numpy, gymnasium", env=library(source))


def test_an_import_that_initialises_cuda(script, library, fake_driver):
    env = library("import ctypes; assert ctypes.CDLL('libcuda.so.1').cuInit(0) == 0")
    main = "assert not ask(int)[0] and not ask(int)[0] and 'CUDA' in verdict(), verdict()"
    script(main, "import gymnasium", env=env | fake_driver)


def test_each_child_prints_what_the_import_does_and_has_its_own_generator(script, library):
    env = library("import random; print('hello'); OWN, FIXED = random.Random(), random.Random(1)")
    top = "import gymnasium as g\ndef draw(): return g.OWN.random(), g.FIXED.random()"
    main = """
    warm_up()
    (_, one), (is_child_warm, other) = ask(draw), ask(draw)
    assert is_child_warm and one[0] != other[0] and one[1] == other[1]
    """
    assert script(main, top, env=env) == "hello\n" * 5
