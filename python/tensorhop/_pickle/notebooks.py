"""Giving a spawned worker what a notebook or a prompt has defined.

A script's workers import it. These cannot, so a message brings the definitions that it names, with
the globals that those use, and they are set in the worker's own `__main__`. Functions there share
their globals as they would in a script, so what an initializer sets is seen by the tasks. For the
same reason each global is pickled apart, and is set again only when the sender's value has changed.

Globals can have objects in common, as a model and its optimizer do. Such an object belongs to the
one that was sent first. The others refer to it by its place in the memo of that one's pickle.
"""

import functools
import io
import pickle
import socket
import sys
import threading
import types
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from .._tracebacks import add_note
from . import Call, by_value, lazy

# A global's pickle, and the globals that it refers into. One that does not pickle has no bytes.
_Pickled = tuple[bytes, list[str]]

_CODE = type, types.FunctionType
_NEVER_COMMON = str, bytes, tuple, types.ModuleType, types.BuiltinFunctionType

# In the sender: the order in which the globals were first sent.
_rank: dict[str, int] = {}
# The `objects` of each when it was last pickled. They are not kept alive, so an id is only a hint.
_sent: dict[str, dict[int, int]] = {}


class _Given(NamedTuple):
    value: object
    # A hash of what it was loaded from.
    version: int
    # By their place.
    objects: dict[int, Any]


# In the receiver: each global as it was last loaded.
_given: dict[str, _Given] = {}
# Those of them that were loaded but not set.
_own: set[str] = set()


class _Arriving(threading.local):
    """The pickles that this thread has yet to load, by name."""

    pickles: dict[str, _Pickled]


_arriving = _Arriving()


def lend_reducers() -> Any:
    return lazy.Pickler(io.BytesIO())


def _main() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _has_identity(obj: Any) -> bool:
    """Whether two copies of it would differ from one. What a module names is found, not copied."""
    cls = type(obj)
    if cls.__hash__ is None:
        return True
    if isinstance(obj, _NEVER_COMMON):
        return False
    if isinstance(obj, _CODE):
        return obj.__module__ == "__main__"
    if isinstance(cls.__hash__, types.FunctionType) and _is_plain(cls):
        return True
    try:
        if hash(obj) not in (id(obj), object.__hash__(obj)):
            return False
    except Exception:  # noqa: BLE001 - it is mutable
        return True
    return not by_value.is_found_by_name(obj)


def _is_plain(cls: Any) -> bool:
    """Whether its instances are set and copied in the default way, unlike a path or an enum."""
    return (
        cls.__setattr__ is object.__setattr__
        and cls.__reduce__ is object.__reduce__
        and cls.__reduce_ex__ is object.__reduce_ex__
    )


class _Definition(lazy.Pickler):
    """Pickles one global, and lists the others that it needs."""

    def __init__(self, value: object) -> None:
        self.file, self.is_class = io.BytesIO(), isinstance(value, type)
        super().__init__(self.file)
        self.needs: list[str] = []
        # The classes that must be there for this one to load.
        self.looks_up: list[str] = []
        self.refers_into: list[str] = []
        self.globals_ref[id(_main())] = Call(_main)
        self.dump(value)
        self.kept = self._take_memo()
        # Those that another global could refer to: the place of each, by id.
        self.objects: dict[int, int] = {}
        for place in range(len(kept := self.kept)):
            # One that only the list and this call refer to was made for the pickle. A container
            # comes before its items, so they are let go by the time that they are counted.
            if kept[place] is not None and sys.getrefcount(kept[place]) > 2:
                self.objects[id(kept[place])] = place
            else:
                kept[place] = None

    def _take_memo(self) -> list[Any]:
        """The objects with an identity, each at its place. The pickler lets go of everything."""
        memo = self.memo.copy()
        self.memo.clear()
        self.globals_ref.clear()
        taken: list[Any] = [None] * len(memo)
        for place, obj in memo.values():
            if _has_identity(obj) and (self.is_class or not isinstance(obj, type)):
                taken[place] = obj
        return taken

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Connection | socket.socket):
            raise TypeError("a descriptor's number would mean something else in another process")
        if type(obj) is by_value.CachedFunction and obj.__module__ == "__main__":
            return by_value.reduce_cached(obj)
        if type(obj) is functools.cached_property:
            return by_value.reduce_property(obj)
        # Classes can refer to each other in a circle, which only one pickle can hold.
        if isinstance(obj, type) and not self.is_class and by_value.is_named_in_main(obj):
            self.looks_up.append(obj.__qualname__.partition(".")[0])
            return _look_up, (obj.__qualname__,)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and len(reduced) > 2:
            # Pickling an instance adds this, which is no change to the class.
            reduced[2][0].pop("__slotnames__", None)
        is_ours = isinstance(obj, types.FunctionType) and obj.__globals__ is _main()
        if is_ours and reduced is not NotImplemented:
            _, slots = reduced[2]
            self.needs += slots["__globals__"]
            slots["__globals__"] = {}
        return reduced


class _Referring(_Definition):
    """The same, but the objects in `owned` are left to their owners."""

    def __init__(self, value: object, owned: dict[int, tuple[str, int]]) -> None:
        self.owned = owned
        super().__init__(value)

    def persistent_id(self, obj: object) -> tuple[str, int] | None:
        if (found := self.owned.get(id(obj))) and found[0] not in self.refers_into:
            self.refers_into.append(found[0])
        return found


def _gather(pending: list[str], wanted: str | None) -> dict[str, _Definition | None]:
    """Those globals, what they need, and those sent before that have objects in common with them.

    Each is pickled alone. The `wanted` one must pickle.
    """
    found: dict[str, _Definition | None] = {}
    ready: dict[str, _Definition] = {}
    main = _main()
    for name in _sent.keys() - main.keys():
        _sent.pop(name, None)
    while pending:
        if (name := pending.pop()) in found or name not in main:
            continue
        try:
            found[name] = alone = ready.get(name) or _Definition(main[name])
        except Exception as error:
            # A value that cannot be sent, such as a lock, may be for an initializer to set.
            if isinstance(main[name], _CODE) or name == wanted:
                add_note(error, f"It is in {name}, which a spawned worker needs from __main__.")
                raise
            found[name] = None
            continue
        _sent[name] = alone.objects
        pending += alone.looks_up + alone.needs
        for other, objects in _sent.copy().items():
            if other in found or objects.keys().isdisjoint(alone.objects.keys()):
                continue
            try:
                ready[other] = ready.get(other) or _Definition(main[other])
            except Exception:  # noqa: BLE001 - that is for a message that needs it to report
                _sent.pop(other, None)
                continue
            _sent[other] = objects = ready[other].objects
            if not objects.keys().isdisjoint(alone.objects.keys()):
                pending.append(other)
    return found


def _in_order(found: dict[str, _Definition]) -> list[str]:
    """As they were first sent, except that each comes after the classes that it looks up."""
    for name in sorted(found, key=lambda name: not found[name].is_class):
        _rank.setdefault(name, len(_rank))

    def turn(name: str) -> tuple[int, bool, int]:
        latest = max(_rank.get(each, 0) for each in (name, *found[name].looks_up))
        return latest, not found[name].is_class, _rank[name]

    return sorted(found, key=turn)


def reduce(obj: Any, defined: set[str]) -> tuple[Any, ...]:
    """For a function or class of `__main__`. The message has the `defined` globals already."""
    wanted = obj.__qualname__.partition(".")[0]
    return _define, (_pickles([wanted], wanted, defined), obj.__qualname__)


def setter_of(names: Iterable[str], defined: set[str]) -> Call:
    """Pickled, this sets some globals of `__main__` in the receiver."""
    return Call(_define, _pickles(names, None, defined), None)


def _pickles(names: Iterable[str], wanted: str | None, defined: set[str]) -> dict[str, _Pickled]:
    found = _gather([name for name in names if name not in defined], wanted)
    defined.update(found)
    pickles: dict[str, _Pickled] = {name: (b"", []) for name, it in found.items() if it is None}
    sendable = {name: it for name, it in found.items() if it is not None}
    owners: dict[str, _Definition] = {}
    for name in _in_order(sendable):
        definition = sendable[name]
        owned = {
            key: (owner, its.objects[key])
            for owner, its in owners.items()
            for key in its.objects.keys() & definition.objects.keys()
        }
        owners[name] = definition = _Referring(_main()[name], owned) if owned else definition
        pickles[name] = definition.file.getvalue(), definition.refers_into
    return pickles


def _define(pickles: dict[str, _Pickled], qualname: str | None) -> Any:
    _arriving.pickles = dict(pickles)
    for name in pickles:
        _set(name)
    return qualname and _look_up(qualname)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, reference: tuple[str, int]) -> Any:
        return _given[reference[0]].objects[reference[1]]


def _set(name: str, is_referred_into: bool = False) -> None:
    """One that this process has by itself stays. It is loaded only if another refers into it."""
    is_own = _is_own(name)
    if name not in _arriving.pickles or (is_own and not is_referred_into):
        return
    data, owners = _arriving.pickles.pop(name)
    for owner in owners:
        _set(owner, is_referred_into=True)
    version = hash((data, *(_given[owner].version for owner in owners)))
    if not data:
        # The last value that did pickle is out of date. One that was set here since then is not.
        if (given := _given.pop(name, None)) and _main().get(name) is given.value:
            _main().pop(name, None)
    elif name not in _given or _given[name].version != version:
        unpickler = _Unpickler(io.BytesIO(data))
        value = unpickler.load()
        memo = unpickler.memo.copy()
        objects = {at: it for at, it in memo.items() if type(it) not in (bytes, tuple)}
        _given[name] = _Given(value, version, objects)
        if is_own:
            _own.add(name)
        else:
            _main()[name] = value


def _is_own(name: str) -> bool:
    """Whether this process has it anyway, as a fork does. A fork server's `main` is no such."""
    server = sys.modules.get("multiprocessing.forkserver")
    is_servers = server is not None and _main().get(name) is server.main
    return name in _own or (name in _main() and name not in _given and not is_servers)


def _look_up(qualname: str) -> Any:
    _set(qualname.partition(".")[0])
    if (found := by_value.find(sys.modules["__main__"], qualname)) is None:
        raise pickle.UnpicklingError(
            f"{qualname} could not be sent from __main__: define it in a module, and import it"
        )
    return found
