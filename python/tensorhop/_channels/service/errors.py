"""A handler's exception on its way to the caller, as a dict that Rust reads too."""

import contextlib
import pickle
import traceback
from typing import Any

from ..._errors import TensorhopError
from ..._tracebacks import HEADING


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in a server."""


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> dict[str, Any]:
    try:
        text = "".join(traceback.format_exception_only(error)).partition(HEADING)[0].strip()
        trace = "".join(traceback.format_exception(error))
    except Exception:  # noqa: BLE001 - formatting runs the error's own code, and must not end the server
        text = type(error).__qualname__
        trace = "".join([*traceback.format_tb(error.__traceback__), text, "\n"])
    account: dict[str, Any] = {"text": _printable(text), "traceback": _printable(trace)}
    with contextlib.suppress(Exception):
        account["pickle"] = pickle.dumps(error)
    return account


def rebuild(account: dict[str, Any]) -> BaseException:
    """One that does not pickle, or whose class the caller lacks, still arrives as its text."""
    error: BaseException = TensorhopError(f"the handler failed: {account['text']}")
    with contextlib.suppress(Exception):
        if isinstance(original := pickle.loads(account["pickle"]), BaseException):
            error = original
    if "traceback" in account:
        # A frozen dataclass refuses a plain assignment.
        cause = RemoteTraceback(f'\n"""\n{account["traceback"]}"""')
        BaseException.__setattr__(error, "__cause__", cause)
    return error
