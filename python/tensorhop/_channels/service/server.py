"""The loops of a service's server."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ... import _imports, _native
from ..._errors import OutOfMemoryError
from ..._tracebacks import add_note, with_frames_as_notes
from . import errors

Handler = Callable[[Any], Any]


def _fail(server: _native.Server, indices: Iterable[int], error: Exception) -> None:
    account = errors.describe(error)
    # Its traceback holds the request, and a task or the program may hold the error for long.
    with_frames_as_notes(error)
    # A call that gets no answer ends in an error that says that the heap was full.
    with contextlib.suppress(OutOfMemoryError):
        for index in indices:
            server.answer(index, account, True)


def _answer(server: _native.Server, index: int, reply: object) -> None:
    try:
        server.answer(index, reply)
    except Exception as error:  # noqa: BLE001 - the caller gets it
        add_note(error, "The server raised this while it sent the handler's reply.")
        _fail(server, [index], error)


def _refuse(server: _native.Server, index: int, error: Exception) -> None:
    add_note(error, "The server raised this while it received the request.")
    _fail(server, [index], error)


def _as_replies(result: Any, count: int) -> list[Any]:
    if isinstance(result, str | bytes | Mapping | set) or not isinstance(result, Iterable):
        raise TypeError(
            f"the handler returned a {type(result).__name__} for a batch: return a list with a "
            "reply for each request"
        )
    if len(replies := list(result)) != count:
        raise ValueError(
            f"the handler returned {len(replies)} replies for a batch of {count} requests: return "
            "one for each, in their order"
        )
    return replies


def _run_one(server: _native.Server, handler: Handler, finish: Handler) -> None:
    try:
        request = server.open()
    except Exception as error:  # noqa: BLE001 - the caller gets it
        return _refuse(server, 0, error)
    try:
        if type(reply := handler(request)) is types.CoroutineType:
            reply = finish(reply)
    except Exception as error:  # noqa: BLE001
        return _fail(server, [0], error)
    # Its memory may be just what the reply needs.
    del request
    _answer(server, 0, reply)
    # Now, since freeing the reply takes time.
    server.deliver()


def _run_batch(server: _native.Server, handler: Handler, finish: Handler, count: int) -> None:
    indices, requests = [], []
    for index in range(count):
        try:
            requests.append(server.open(index))
        except Exception as error:  # noqa: BLE001 - the caller gets it
            _refuse(server, index, error)
        else:
            indices.append(index)
    try:
        if type(replies := handler(requests) if indices else []) is types.CoroutineType:
            replies = finish(replies)
        replies = _as_replies(replies, len(indices))
    except Exception as error:  # noqa: BLE001 - the callers get it
        _fail(server, indices, error)
    else:
        del requests
        for index, reply in zip(indices, replies, strict=True):
            _answer(server, index, reply)
    server.deliver()


@contextlib.contextmanager
def _own_loop() -> Iterator[Handler]:
    """Gives what runs a coroutine, on an event loop that is made for the first."""

    @functools.cache
    def start() -> tuple[Any, Any]:
        asyncio = _imports.import_safely("asyncio")
        return asyncio, stack.enter_context(asyncio.Runner())

    def finish(coroutine: Any) -> Any:
        asyncio, runner = start()
        try:
            return runner.run(coroutine)
        except asyncio.CancelledError as cancelled:
            raise RuntimeError("the handler was cancelled") from cancelled

    with contextlib.ExitStack() as stack:
        yield finish


def serve(service: _native.Service, handler: Handler, most: int | None, max_wait: float) -> None:
    with _own_loop() as finish:
        server = service._server(_native.SendPolicy.DEFAULT)
        try:
            while count := server.take(most or 1, max_wait):
                if most:
                    _run_batch(server, handler, finish, count)
                else:
                    _run_one(server, handler, finish)
        finally:
            server.leave()
