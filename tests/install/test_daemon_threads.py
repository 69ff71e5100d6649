"""The interpreter exits while a daemon thread runs Python code that tensorhop has called."""

import pytest
from support.command import RUN

SOURCE = """
    import multiprocessing, sys, threading, time

    def stay():
        inside.set()
        while True:
            time.sleep(0.01)

    class Out:
        def __reduce__(self):
            stay()

    class In:
        def __reduce__(self):
            return stay, ()

    class SlowToEnd:
        def __del__(self, sleep=time.sleep):
            sleep(0.1)

    def work():
        {}

    context, inside, sys.slow = multiprocessing.get_context("fork"), threading.Event(), SlowToEnd()
    queue, (reader, writer), pool = context.SimpleQueue(), context.Pipe(), context.Pool(1)
    result = pool.apply_async(time.sleep, (60,), callback=id)
    threading.Thread(target=work, daemon=True).start()
    inside.wait()
"""


@pytest.mark.parametrize(
    "work",
    [
        "queue.put(Out())",
        "queue.put(In()), queue.get()",
        "writer.send(Out())",
        "writer.send(In()), reader.recv()",
        "[(result.wait(0.01), inside.set()) for _ in range(9999)]",
    ],
)
def test_it_exits_cleanly(programs, work):
    assert programs.run_source(SOURCE.format(work), launcher=RUN) == ""
