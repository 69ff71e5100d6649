"""The meters of channels. The native module calls `origin` and `meter`.

A *site* is all the channels of one kind that one line makes. Its text is stored in each of them as
its origin, so every process that uses one knows where to count.
"""

import os
import sys

from .. import _journal, _native
from . import places
from .places import Place

# What a channel has room for.
_ORIGIN_BYTES = 64
_OWNERS = ("pool", "executor")

_announced: set[str] = set()
_meters: dict[tuple[str, str], _native.Meter | None] = {}


def site(kind: str, place: Place) -> str:
    file, line = place
    room = _ORIGIN_BYTES - len(f"{kind} :{line}")
    tail = file.encode(errors="replace")[-room:].decode(errors="ignore")
    if (text := f"{kind} {tail}:{line}") not in _announced:
        _announced.add(text)
        _journal.note("site", site=text, kind=kind, file=file, line=line)
    return text


def origin(usual: str, kind: str) -> str:
    """For a channel that this thread is making, whose origin would be `usual`."""
    if usual in _announced:
        return usual
    if places.loading.place:
        return site("loader", places.loading.place)
    # An owner is named as in "a pool's tasks", and anything else by a file and a line.
    owners = (it for it in _OWNERS if it in usual and ":" not in usual)
    return site(next(owners, kind), places.here()[0])


def meter_for(site: str, role: str, **fields: object) -> _native.Meter | None:
    def use(fd: int, offset: int) -> None:
        _meters[site, role] = _native.Meter(fd, offset)

    if (site, role) not in _meters:
        fields |= places.who()
        _journal.note("meter", _native.Meter.BYTES, use, site=site, role=role, **fields)
    return _meters.setdefault((site, role), None)


def meter(origin: str, kind: str, name: str | None, is_server: bool) -> _native.Meter | None:
    """For a channel that this process uses. One that another job has made is known by its name."""
    if sys.is_finalizing():
        return None
    role = "server" if is_server else "user"
    return meter_for(origin or f"{kind} {name}", role, kind=kind, channel_name=name)


def _begin() -> None:
    _meters.clear()
    places.loading.place = None
    _native.start_metering(sys.modules[__name__])


def start() -> None:
    _begin()
    os.register_at_fork(after_in_child=_begin)
