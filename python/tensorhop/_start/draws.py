"""Noticing what a template's imports draw for themselves: the pid, random numbers and names.

A real child would get its own. So each is either drawn again in every child, or a reason to leave
the import out. This is what makes it safe for a vetted library to import a package that is not.
"""

import _random
import contextlib
import functools
import os
import random
import sys
from collections.abc import Container, Iterator
from types import FrameType, ModuleType
from typing import Any

from .. import _native
from .._patch.registry import DRAWS
from . import libraries


def _culprit(frame: FrameType | None) -> str | None:
    """The module that is being imported, unless its draws are known to do no harm."""
    while frame and (name := frame.f_globals.get("__name__")) not in libraries.SELF_CHECKING:
        # An extension module has no frame of its own.
        if is_extension := frame.f_code.co_qualname == "ExtensionFileLoader.exec_module":
            name = frame.f_locals["module"].__name__
        if is_extension or frame.f_code.co_name == "<module>":
            return None if name in (*libraries.RENEWALS, *libraries.FORGETFUL) else str(name)
        frame = frame.f_back
    return None


class Draws:
    def __init__(self) -> None:
        self._culprits: list[str] = []
        self._temporary: list[str] = []
        # Each generator that was seeded by the system, its first state, and who may not use it.
        self._generators: dict[int, tuple[random.Random, Any, str | None]] = {}
        self._add(random._inst, "a module")

    def _add(self, generator: random.Random, culprit: str | None) -> None:
        self._generators[id(generator)] = generator, random.Random.getstate(generator), culprit

    @contextlib.contextmanager
    def noticed(self) -> Iterator[None]:
        def noticing(standard: Any) -> Any:
            @functools.wraps(standard)
            def draw(*args: Any) -> Any:
                if is_on and (culprit := _culprit(sys._getframe(1))):
                    self._culprits.append(culprit)
                return standard(*args)

            return draw

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            originals["Random.seed"](generator, a, version)
            if is_on:
                self._generators.pop(id(generator), None)
                if a is None:
                    self._add(generator, _culprit(sys._getframe(1)))

        is_on, originals = True, {path: DRAWS.original(path) for path in DRAWS.changes}
        stand_ins = {at: seed if "seed" in at else noticing(old) for at, old in originals.items()}
        DRAWS.apply(stand_ins)

        def note_temporary(event: str, args: Any) -> None:
            if event.startswith("tempfile."):
                self._temporary.append(args[0])

        _native.set_audit_hook(note_temporary)
        try:
            yield
        finally:
            is_on = False
            _native.set_audit_hook(None)
            DRAWS.apply(originals)
            # `from os import urandom` has taken a stand-in.
            for names in filter(None, (_plain_globals(it) for it in list(sys.modules.values()))):
                for path, stand_in in stand_ins.items():
                    name = path.rpartition(".")[2]
                    for alias in (name, f"_{name}"):
                        if names.get(alias) is stand_in:
                            names[alias] = originals[path]

    def problem(self, modules: Container[str]) -> str | None:
        """After an import that has loaded these modules."""
        if libraries.DRAWS_ONE_NUMBER in modules and id(random._inst) in self._generators:
            (twin := _random.Random()).setstate(self._generators[id(random._inst)][1][1])
            twin.getrandbits(24)
            if twin.getstate() == random.getstate()[1]:
                self._add(random._inst, "a module")
        if any(map(os.path.lexists, self._temporary)):
            return "it makes a temporary file or folder, which children must not share"
        if self._culprits:
            return f"{self._culprits[0]} asks for the pid or for random bytes"
        for generator, state, culprit in self._generators.values():
            if culprit and random.Random.getstate(generator) != state:
                return f"{culprit} draws random numbers"
        return None

    def reseed(self) -> None:
        """In a child."""
        for generator, _, _ in self._generators.values():
            random.Random.seed(generator)


def _plain_globals(module: object) -> dict[str, Any] | None:
    return vars(module) if type(module) is ModuleType else None
