"""The programs of test_first_uses.py."""

import contextlib
import ctypes
import faulthandler
import json
import os
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import tensorhop
from support import DEADLINE
from tensorhop import _imports, _native


def print_cells():
    """Print each of PyO3's static cells, and whether it holds an object."""
    listing = subprocess.check_output(["nm", "--demangle", "-S", _native.__file__], text=True)
    entry = re.search(r"^(\w+) \w+ T PyInit__native$", listing, re.MULTILINE)
    if not entry:
        return print("null")
    address = ctypes.cast(ctypes.CDLL(_native.__file__).PyInit__native, ctypes.c_void_p).value
    base = address - int(entry[1], 16)
    statics = [
        (base + int(offset, 16), int(size, 16), name)
        for offset, size, name in re.findall(r"^(\w+) (\w+) [bd] (.*)$", listing, re.MULTILINE)
    ]
    end = max(at + size for at, size, _ in statics)
    cells = []
    for at, size, name in statics:
        if re.search(r"::INTERNED\b", name) or (size == 16 and re.match(r"<?pyo3::", name)):
            # An object's address is the only large word that does not point into the library.
            words = (ctypes.c_size_t * (size // 8)).from_address(at)
            cells.append((name, any(word > 4096 and not base <= word < end for word in words)))
    print(json.dumps(cells))


class _Watcher:
    """A finder that finds nothing, and calls `action` with the name of each new module."""

    def __init__(self, action):
        self.action = action
        sys.meta_path.insert(0, self)

    def find_spec(self, name, *_):
        self.action(name)


def _serve_a_coroutine(_):
    async def echo(request):
        return request

    service = tensorhop.Service()
    threading.Thread(target=service.serve, args=(echo,), daemon=True).start()
    assert service.call(1) == 1


def _with_a_message(channel, send):
    getattr(channel, send)(1)
    return channel


_FIRST_CALLS = {
    "put": lambda _: tensorhop.Queue().put(slice(np.ones(2))),
    "path": lambda folder: tensorhop.Queue(name=f"{folder}/queue"),
    "share": lambda _: tensorhop.share({"a": np.ones(2)}),
    "freeze": lambda _: tensorhop.freeze({frozenset(): np.ones(2)})[frozenset()],
    "put_async": lambda _: tensorhop.Queue().put_async(1),
    "get_async": lambda _: _with_a_message(tensorhop.Queue(), "put").get_async(),
    "get_many_async": lambda _: _with_a_message(tensorhop.Queue(), "put").get_many_async(1),
    "latest_async": lambda _: _with_a_message(tensorhop.Latest(), "publish").get_async(),
    "submit": lambda _: tensorhop.Service().submit(1),
    "serve": _serve_a_coroutine,
}


def imports_delay_forks(call, folder):
    imports, finish = [], id
    if call.endswith("async"):
        import asyncio

        finish = asyncio.new_event_loop().run_until_complete
    _Watcher(lambda name: imports.append((name, bool(_imports._importers))))
    finish(_FIRST_CALLS[call](folder))
    exposed = [name for name, is_protected in imports if not is_protected]
    assert imports and not exposed, exposed


def _fork(in_the_child=int):
    if not (child := os.fork()):
        in_the_child()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def fork_during_an_import():
    import logging  # noqa: F401 (If it is new, its handler runs before tensorhop's.)

    faulthandler.dump_traceback_later(DEADLINE, exit=True)
    is_importing, is_forking = threading.Event(), threading.Event()
    os.register_at_fork(before=is_forking.set)

    def pause(name):
        if name == "concurrent.futures._base":
            is_importing.set()
            is_forking.wait()

    _Watcher(pause)
    thread = threading.Thread(target=_FIRST_CALLS["submit"], args=(None,))
    thread.start()
    is_importing.wait()
    _fork(lambda: _FIRST_CALLS["submit"](None))
    thread.join()


def first_call_inside_loggings_lock():
    import logging.config

    faulthandler.dump_traceback_later(DEADLINE, exit=True)
    is_forking = threading.Event()
    os.register_at_fork(before=is_forking.set)
    forker = threading.Thread(target=_fork)

    def make_handler():
        forker.start()
        is_forking.wait()
        return logging.handlers.QueueHandler(tensorhop.Queue())

    logging.config.dictConfig({"version": 1, "handlers": {"queue": {"()": make_handler}}})
    forker.join()


def interrupted_imports():
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    # Python's own import machinery is not under test, and need not survive this.
    _imports._import_past_shadows = str
    for turn in range(3000):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, (1 + turn % 50) * 1e-6)
            while True:
                _imports.import_safely("absent")
        assert not _imports._importers
