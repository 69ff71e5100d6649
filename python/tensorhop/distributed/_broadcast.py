"""Broadcasting an object.

One rank of each host, its leader, makes shared buffers and offers them to the others through a
named queue. The source fills its own, and the leaders pass the bytes along a chain. Each rank then
swaps its buffers for private views of them. Ranks wait for each other only in the group's own
operations, so its timeout is the only one.
"""

import contextlib
import operator
import secrets
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._channels.queue import Queue
from .._errors import TensorhopError
from .._share import empty
from . import _packing
from ._packing import Buffer
from ._ranks import Ranks

# A leader forwards one piece while it receives the next.
_PIECE_BYTES = 8 << 20
# Far from the tags of a program's own sends.
_FIRST_TAG = 0x7468_0000
_ATTEMPT_SECONDS = 0.5


def broadcast(obj: Any, src: int = 0, group: dist.ProcessGroup | None = None) -> Any:
    """Return a snapshot of rank `src`'s `obj` on every rank of `group`, `src` included.

    Every rank of the group calls it; the others' `obj` is ignored. As in `torch.distributed`, `src`
    is a global rank. `obj` is anything that pickles. Its torch tensors, NumPy arrays and
    out-of-band buffers cross the network once per host, and that host's ranks read one copy of
    them. So it is with a frozen container. A rank's writes are its own.

    CUDA tensors arrive on each rank's current device, with one copy on each GPU. If several ranks
    use one GPU, its copy is read-only.

    If a rank cannot send or make room, it raises its error and the others raise `TensorhopError`.
    """
    if not dist.is_initialized():
        raise TensorhopError(
            "there is no process group: call torch.distributed.init_process_group() first"
        )
    if dist.get_rank(group) < 0:
        raise ValueError(
            f"rank {dist.get_rank()} is not in the group: call broadcast on its members only"
        )
    ranks = Ranks(group or dist.group.WORLD)  # type: ignore[arg-type]
    with contextlib.ExitStack() as names:
        return _packing.unpack(_Broadcast(ranks, names).run(obj, src))


class _Broadcast:
    """One rank's part in one call."""

    def __init__(self, ranks: Ranks, names: contextlib.ExitStack) -> None:
        self.ranks, self.names = ranks, names
        # Without NCCL, CUDA buffers travel as host memory and are uploaded at the end.
        self.has_nccl = "nccl" in ranks.backends.get("cuda", "")
        self.token = secrets.token_hex(16)
        self.wanted: list[Buffer] = []
        # Those that this rank has so far, by their index in `wanted`.
        self.buffers: dict[int, torch.Tensor] = {}

    def run(self, obj: object, src: int) -> list[torch.Tensor]:
        ranks = self.ranks
        hosts = ranks.hosts()
        source = ranks.together(lambda: self._pack(obj, src))
        highest, negated_lowest = ranks.largest(source, -source)
        if highest != -negated_lowest:
            raise ValueError("the ranks disagree about src: give the same one on every rank")
        self.token, self.wanted = ranks.tell((self.token, self.wanted), source)
        leaders = [source if host == hosts[source] else host for host in hosts]
        on_cuda = [index for index, buffer in enumerate(self.wanted) if buffer.on_cuda]
        by_nccl = on_cuda if self.has_nccl else []
        by_host = sorted(set(range(len(self.wanted))) - set(by_nccl))

        def prepare() -> None:
            if on_cuda and not torch.cuda.is_available():
                raise TensorhopError(
                    "the object has CUDA tensors and this rank has no GPU: send CPU tensors"
                )
            for index in by_nccl + (by_host if leaders[ranks.rank] == ranks.rank else []):
                if index not in self.buffers:
                    self.buffers[index] = self._allocate(self.wanted[index])
            self._offer("host", leaders, by_host)

        ranks.together(prepare)
        chain = [source, *sorted(set(leaders) - {source})]
        if len(chain) > 1 and "cpu" not in ranks.backends:
            self._stage_through_gpus(by_host, source)
        elif len(chain) > 1 and ranks.rank in chain:
            self._relay(by_host, chain)
        for index in by_nccl:
            # NCCL takes one rank for each GPU, and finds its own way from host to host.
            dist.broadcast(self.buffers[index], group=ranks.group, group_src=source)
        ranks.together(lambda: self._fetch("host", leaders))
        on_this_gpu = self._upload(on_cuda, hosts) if on_cuda and not self.has_nccl else 1
        ranks.together(lambda: self._make_private(leaders.count(leaders[ranks.rank]), on_this_gpu))
        return [self.buffers[index] for index in range(len(self.wanted))]

    def _make_private(self, on_this_host: int, on_this_gpu: int) -> None:
        """Keep this rank's writes from the others, of which so many have the same buffers."""
        private: dict[int, torch.Tensor] = {}
        for on_cuda, readers in (False, on_this_host), (True, on_this_gpu):
            chosen = {
                index: self.buffers[index]
                for index, buffer in enumerate(self.wanted)
                if buffer.on_cuda == on_cuda and not buffer.is_frozen
            }
            views = _native.private_views(list(chosen.values()), readers > 1)
            private.update(zip(chosen, views, strict=True))
        self.buffers |= private

    def _allocate(self, buffer: Buffer) -> Any:
        device = "cuda" if buffer.on_cuda and self.has_nccl else "cpu"
        return empty(buffer.size, torch.uint8, device)

    def _pack(self, obj: object, src: int) -> int:
        """Take the snapshot if this rank is the source. Return the source's rank in the group."""
        members = dist.get_process_group_ranks(self.ranks.group)
        if operator.index(src) not in members:
            raise ValueError(f"src is {src}: give the global rank of one of the group's members")
        if members.index(src) == self.ranks.rank:
            self.wanted, buffers = _packing.pack(obj, self._allocate)
            self.buffers = dict(enumerate(buffers))
        return members.index(src)

    def _name(self, stage: str, leader: int) -> str:
        return f"broadcast-{self.token}-{stage}-{leader}"

    def _offer(self, stage: str, leaders: list[int], indices: list[int]) -> None:
        """Leave buffers for each rank that this one leads."""
        if (followers := leaders.count(self.ranks.rank) - 1) > 0:
            queue = Queue(name=self._name(stage, self.ranks.rank))
            self.names.callback(queue.close)
            for _ in range(followers):
                queue.put({index: self.buffers[index] for index in indices})

    def _fetch(self, stage: str, leaders: list[int]) -> None:
        if (leader := leaders[self.ranks.rank]) != self.ranks.rank:
            queue = Queue.open(self._name(stage, leader), _ATTEMPT_SECONDS)
            with contextlib.closing(queue):
                self.buffers |= queue.get(timeout=_ATTEMPT_SECONDS)

    def _relay(self, indices: list[int], chain: list[int]) -> None:
        """Receive from the previous leader, straight into shared memory, and send to the next."""
        group, position = self.ranks.group, chain.index(self.ranks.rank)
        pieces = [p for index in indices for p in torch.split(self.buffers[index], _PIECE_BYTES)]
        tagged = list(enumerate(pieces, _FIRST_TAG))
        arrivals: dict[int, Any] = {
            tag: dist.irecv(piece, group=group, tag=tag, group_src=chain[position - 1])
            for tag, piece in tagged
            if position > 0
        }
        departures: list[Any] = []
        for tag, piece in tagged:
            if arrivals:
                arrivals[tag].wait()
            if position + 1 < len(chain):
                departures += [dist.isend(piece, None, group, tag, group_dst=chain[position + 1])]
        for departure in departures:
            departure.wait()

    def _stage_through_gpus(self, indices: list[int], source: int) -> None:
        """Carry host buffers over a group that has only NCCL. Only the leaders keep the bytes."""
        stage = torch.empty(_PIECE_BYTES, dtype=torch.uint8, device="cuda")
        for index in indices:
            size = self.wanted[index].size
            for start in range(0, size, _PIECE_BYTES):
                piece, where = stage[: size - start], slice(start, start + _PIECE_BYTES)
                if self.ranks.rank == source:
                    piece.copy_(self.buffers[index][where])
                dist.broadcast(piece, group=self.ranks.group, group_src=source)
                if self.ranks.rank != source and index in self.buffers:
                    self.buffers[index][where].copy_(piece)

    def _upload(self, indices: list[int], hosts: list[int]) -> int:
        """Have one rank on each GPU copy buffers there. Return how many ranks use this GPU."""
        ranks = self.ranks
        uuid = ranks.together(lambda: str(torch.cuda.get_device_properties().uuid))
        gpus = ranks.gather((hosts[ranks.rank], uuid))
        leaders = [gpus.index(gpu) for gpu in gpus]

        def copy() -> None:
            if leaders[ranks.rank] == ranks.rank:
                for index in indices:
                    target = empty(self.wanted[index].size, torch.uint8, "cuda")
                    self.buffers[index] = target.copy_(self.buffers[index])
                self._offer("gpu", leaders, indices)

        ranks.together(copy)
        ranks.together(lambda: self._fetch("gpu", leaders))
        return leaders.count(leaders[ranks.rank])
