"""Calling a function in a new interpreter, so that its crash or hang is only a result."""

import contextlib
import functools
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar, cast

from .._waiting import attempts

T = TypeVar("T")

_EXIT_SECONDS = 10


class Failure(Exception):
    """The function raised, crashed or ran out of time."""


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"


def _answer(pipe: Connection, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    # Standard output may be JSON, which a library's chatter must not spoil.
    os.dup2(2, 1)
    try:
        pipe.send((True, function(*arguments)))
    except Exception as error:  # noqa: BLE001 (the caller reports it)
        pipe.send((False, describe(error)))


def _lead(seconds: float, *call: Any) -> None:
    os.setsid()
    # This ends the group even if the caller is killed first.
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
    signal.alarm(int(seconds) + 2 * _EXIT_SECONDS)
    _answer(*call)


class Call:
    """A function that runs in a child. As a context manager, it ends the child."""

    def __init__(
        self, method: str, function: Callable[..., object], *arguments: Any, entry: Any = _answer
    ) -> None:
        context: Any = multiprocessing.get_context(method)
        self._pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=entry, args=(theirs, function, arguments))
        with theirs:
            self.process.start()

    def is_over(self) -> bool:
        """Whether the function has answered, or its process has ended."""
        # The child's own children may keep the pipe open, so its end is not enough.
        return self._pipe.poll() or self.process.exitcode is not None

    def let_exit(self) -> None:
        """Give the process time to clean up. A `join` would also wait for its descendants."""
        any(self.process.exitcode is not None for _ in attempts(_EXIT_SECONDS, 0.005))

    def result(self, seconds: float, partner: "Call | None" = None) -> Any:
        """What the function returned. Its `Failure` is raised, and so is that of `partner`."""
        deadline = time.monotonic() + seconds
        while not self.is_over():
            if partner and partner.is_over():
                partner.result(0)
                partner = None
            if time.monotonic() > deadline:
                raise Failure(f"no answer within {seconds:.0f} s")
            self._pipe.poll(0.1)
        with contextlib.suppress(EOFError):
            if self._pipe.poll():
                returned, value = self._pipe.recv()
                if not returned:
                    raise Failure(value)
                self.let_exit()
                return value
        self.let_exit()
        code = self.process.exitcode or 0
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        raise Failure(f"the process ended with {how}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.join()
        self._pipe.close()


def isolated(seconds: float, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a process group of its own, of which nothing is left afterwards."""
    with Call("spawn", function, *arguments, entry=functools.partial(_lead, seconds)) as call:
        try:
            return cast(T, call.result(seconds))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(call.process.pid, signal.SIGKILL)
