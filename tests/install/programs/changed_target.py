"""A program on a standard library that is not as the patch in the argument expects."""

import multiprocessing as mp
import sys
from concurrent.futures import ProcessPoolExecutor, process
from multiprocessing import connection, context, managers, pool

import tensorhop
from tensorhop._patch import registry


def add_a_parameter(owner, name, module):
    """As a later Python might. The function has to come from the module itself."""
    vars(module)["_before"] = getattr(owner, name)
    source = "lambda self, *args, novel=None: _before(self, *args)"
    setattr(owner, name, eval(source, vars(module)))


patch = getattr(registry, sys.argv[1])
match sys.argv[1]:
    case "CONTEXTS":
        add_a_parameter(context.BaseContext, "Queue", context)
    case "PROCESSES":
        add_a_parameter(mp.process.BaseProcess, "join", mp.process)
    case "PIPES":
        add_a_parameter(connection.Connection, "send", connection)
    case "EXECUTORS":
        add_a_parameter(process._WorkItem, "__init__", process)
    case "MANAGERS":
        patch.reads = ["something_renamed"]
before = {path: patch.original(path) for path in patch.changes}
tensorhop.install()

with ProcessPoolExecutor(1, mp.get_context("fork")) as executor:
    assert executor.submit(abs, -1).result() == 1
    is_ours = type(executor._call_queue).__module__.startswith("tensorhop")
    assert is_ours == (sys.argv[1] not in ("CONTEXTS", "EXECUTORS"))
with pool.Pool(1, context=mp.get_context("fork")) as workers:
    assert workers.apply(len, [bytes(1 << 20)]) == 1 << 20
with tensorhop.get_context("fork").Manager() as manager:
    assert isinstance(manager, managers.SyncManager) and manager.list([1])[0] == 1
reader, writer = mp.Pipe()
writer.send(1, **({"novel": True} if sys.argv[1] == "PIPES" else {}))
assert reader.recv() == 1

assert patch.mismatch() and not patch.is_applied
assert before == {path: patch.original(path) for path in patch.changes}
assert [other.name for other in registry.PATCHES if other.is_applied]
