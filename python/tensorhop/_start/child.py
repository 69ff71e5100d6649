"""A warm child: it runs the program's modules, and is handed each library as it imports that."""

import os
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker, spawn
from typing import Any, NoReturn

from .._patch.registry import PREPARATION
from . import libraries, settings
from .fast_exit import FastExit
from .preload import Preloaded, listing
from .watch import Snapshot, Watch, hide_frames


class Child(Watch):
    """A subclass has what differs between the children of `spawn` and those of a fork server."""

    tracker_fd: int

    def __init__(
        self, preloaded: Preloaded, fast_exit: FastExit, link: socket.socket, fields: Any
    ) -> None:
        """`fields` are what the parent has sent over the `link`."""
        super().__init__()
        self.preloaded, self.fast_exit, self.link = preloaded, fast_exit, link
        self.preparation, self.target_modules, self.details = fields
        self.pending = preloaded.steps[::-1]

    def commit(self) -> None:
        """The child has all its libraries, and from now on it may have effects."""

    def give_up(self) -> NoReturn:
        """Have a real child take this one's place."""
        raise NotImplementedError

    def finish(self) -> int:
        """Do all that the standard child does, and return its exit status."""
        raise NotImplementedError

    def begin(self) -> None:
        preloaded = self.preloaded
        if any(
            listing(folder, preloaded.sought) != was for folder, was in preloaded.listings.items()
        ):
            # The log is sound, but this template is out of date.
            preloaded.log.write("stale")
            self.give_up()
        self.snapshot = Snapshot(preloaded.names, preloaded.dicts)
        self.state: object = None

    def fall_back(self, reason: str, index: int | None = None) -> NoReturn:
        self.preloaded.log.write("cut", self.pending[-1].number if index is None else index, reason)
        self.give_up()

    @hide_frames
    def reach(self, name: str, really_import: Callable[[], Any]) -> Any:
        if name not in self.preloaded.modules:
            # Its package may be hidden. If so, that import comes here too.
            return really_import()
        # A lazy package may have an attribute already, for which a real child imports a submodule.
        while name != self.pending[-1].name and name not in sys.modules:
            if (
                len(self.pending) == 1
                or libraries.top_level(self.pending[-1].name) not in sys.modules
            ):
                self.fall_back(f"not every child imports {name} at the same point")
            self._hand_over()
        if name not in sys.modules:
            self._hand_over()
        return sys.modules[name]

    def _hand_over(self) -> None:
        step = self.pending[-1]
        if settings.current() != step.before or libraries.state() != self.state:
            self.fall_back(f"children differ in their settings when they import {step.name}")
        if not sys.modules.keys().isdisjoint(step.sought):
            self.fall_back(f"a child has a module of its own that {step.name} looks for")
        if len(self.pending) == 1 and (change := self.snapshot.change()):
            self.fall_back(f"a child changes {change} before its imports", 0)
        sys.modules.update(step.modules)
        for names, name, module in step.attributes:
            names[name] = module
        if step.after:
            settings.apply(step.after, step.filters)
        for name, renew in libraries.RENEWALS.items():
            if name in step.modules:
                try:
                    renew(step.modules[name])
                    self.snapshot.accept(name)
                except Exception as error:  # noqa: BLE001 - it is not the program's to catch
                    self.fall_back(f"this release of {name} cannot be seeded anew: {error!r}")
        self.state = libraries.state()
        self.pending.pop()
        if not self.pending:
            self._commit()

    def _commit(self) -> None:
        self.is_over = True
        for name, module in self.preloaded.ours.items():
            sys.modules.setdefault(name, module)
        os.close(self.preloaded.log.fd)
        self.commit()
        for fd, data in self.preloaded.output:
            stream: Any = sys.stdout if fd == 1 else sys.stderr
            stream.buffer.write(data)
            if stream.line_buffering:
                stream.flush()

    def run(self) -> int:
        threading.main_thread()._set_native_id()  # type: ignore[attr-defined]
        resource_tracker._resource_tracker._fd = self.tracker_fd  # type: ignore[attr-defined]
        try:
            self.preloaded.draws.reseed()
            libraries.renew_logging(sys.modules["logging"])
            self.prepare(self.preparation, self.target_modules)
        except (Exception, SystemExit) as error:
            if self.is_over:
                raise
            self.fall_back(f"a child raised {error!r} before all its imports")
        if not self.is_over:
            self.fall_back(f"not every child imports {self.pending[-1].name}")
        # The pipe has been left unread, for a real child. Its preparation data is done with.
        standard = spawn.prepare
        PREPARATION.apply({"prepare": lambda data: PREPARATION.apply({"prepare": standard})})
        return self.finish()
