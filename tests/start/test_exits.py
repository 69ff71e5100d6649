"""What a child leaves open is finalized at its exit as Python would, however it was started."""

import gzip
import subprocess

import pytest

PARTS = """
import _thread, codecs, gzip, io
import numpy

class Named:
    def __init__(self, name, part=None):
        self.name, self.part = name, part

    def __del__(self, write=os.write):
        write(1, self.name)

def exit_code(function, *args):
    child = multiprocessing.get_context("spawn").Process(target=function, args=args)
    child.start()
    child.join()
    return child.exitcode
"""


def test_an_object_is_finalized_before_those_that_it_holds(script, tmp_path):
    top = f"""{PARTS}
def leave():
    numpy.kept = Named(b"outer ", [Named(b"inner")])
    numpy.file = io.BufferedWriter(gzip.open("{tmp_path}/out", "wb"))
    numpy.file.write(b"data")
"""
    assert script("warm_up(); assert ask(leave)[0]", top) == "outer inner"
    assert gzip.decompress((tmp_path / "out").read_bytes()) == b"data"


def test_the_exit_code_goes_by_the_streams_in_use(script):
    top = f"""{PARTS}
def detach():
    os.dup2(1, 2)
    sys.stdout = codecs.getwriter("utf-8")(sys.stdout.detach())
    print("wrapped")

def fill(is_replaced):
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
    print("lost")
    sys.stderr = io.StringIO()
    if is_replaced:
        sys.stdout = io.StringIO()
"""
    main = """
    warm_up()
    assert [exit_code(detach), exit_code(fill, True), exit_code(fill, False)] == [0, 0, 120]
    """
    assert script(main, top, env={"PYTHONUNBUFFERED": ""}) == "wrapped\n"


def test_a_raw_threads_objects_and_an_unhashable_class_are_left_to_python(script):
    top = f"""{PARTS}
def start_thread():
    _thread.start_new_thread(lambda held: time.sleep(99), (Named(b"in use"),))
    while not _thread._count():
        time.sleep(0.01)

def keep_unhashable():
    os.dup2(1, 2)
    meta = type("Meta", (type,), {{"__eq__": lambda *_: False}})
    numpy.kept = meta("Odd", (), {{}})(), Named(b"finalized")
"""
    main = "warm_up(); assert ask(start_thread)[0] and ask(keep_unhashable)[0]"
    assert script(main, top) == "finalized"


def test_an_arrow_stream_is_flushed(script, tmp_path):
    pytest.importorskip("pyarrow")
    top = f"""
    import pyarrow

    def leave():
        global streams
        streams = {{"one": pyarrow.output_stream("{tmp_path}/out", buffer_size=4096)}}
        streams["one"].write(b"data")
    """
    script("warm_up(); assert ask(leave)[0]", top)
    assert (tmp_path / "out").read_text() == "data"


def test_a_preloaded_tool_runs_its_destructor(script, tmp_path):
    source = """
    #include <stdlib.h>
    #include <unistd.h>
    __attribute__((destructor)) void report() { if (getenv("REPORT")) write(1, "report", 6); }
    """
    compile_ = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tool := str(tmp_path / "tool.so")]
    subprocess.run(compile_, input=source, text=True, check=True)
    main = "warm_up(); assert ask(os.putenv, 'REPORT', '1')[0]"
    assert script(main, env={"LD_PRELOAD": tool}) == "report"


@pytest.mark.parametrize("library", ["sys", "numpy"])
def test_what_has_been_pickled_does_not_keep_the_programs_files_open(script, tmp_path, library):
    top = f"""
    import {library}
    from multiprocessing.reduction import ForkingPickler

    class Own:
        def method(self): ...

    class Registered: ...

    ForkingPickler.register(Registered, lambda _: (Registered, ()))

    def leave(queue, name):
        global file
        file = open("{tmp_path}/" + name, "w")
        file.write("data")
        queue.put([Own(), Registered()])
        queue.get()
    """
    main = """
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    for name in ("first", "second"):
        (child := context.Process(target=leave, args=(queue, name))).start()
        child.join()
    leave(queue, "parent")
    """
    script(main, top)
    assert [(tmp_path / it).read_text() for it in ("first", "second", "parent")] == ["data"] * 3
