"""Each transport as a one-way link. It is made before a fork, and each end is opened after."""

import ctypes
import multiprocessing
import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from ... import Queue
from . import packing
from .catalogue import KIB, Workload
from .packing import Message

Send = Callable[[Message], object]
# It hands the next message to a reader, which must not keep it: it may be the transport's memory.
Receive = Callable[[Callable[[Message], int]], int]

# Longer than any run.
_FOREVER = 1e5


def _room(workload: Workload) -> int:
    """The bytes of one message with its headers."""
    return workload.size + 128 * workload.tensors + KIB


class Link:
    """`place` is a path of the link's own, in a folder whose name starts all shared memory's."""

    def __init__(self, workload: Workload, place: Path) -> None:
        self.workload, self.place = workload, place
        self.queue = self.create()

    def create(self) -> Any:
        return None

    def sender(self) -> Send:
        send: Send = self.queue.put
        return send

    def receiver(self) -> Receive:
        get = self.queue.get
        return lambda read: read(get())

    def close(self) -> None:
        """Called where the link was made, once both ends are gone."""


class Tensorhop(Link):
    def create(self) -> Any:
        return Queue(self.workload.depth)


class Stdlib(Link):
    module = "multiprocessing"

    def create(self) -> Any:
        return import_module(self.module).get_context("fork").Queue(self.workload.depth)


class DropIn(Stdlib):
    module = "tensorhop.multiprocessing"


class Torch(Stdlib):
    module = "torch.multiprocessing"


class Pipe(Link):
    def create(self) -> Any:
        # A duplex pipe is a socket, which has a larger buffer.
        return multiprocessing.Pipe(duplex=True)

    def sender(self) -> Send:
        send = self.queue[0].send_bytes
        return lambda message: send(packing.joined(message))

    def receiver(self) -> Receive:
        receive = self.queue[1].recv_bytes
        return lambda read: read(packing.from_joined(receive()))


class FasterFifo(Link):
    def create(self) -> Any:
        size = self.workload.depth * _room(self.workload)
        return import_module("faster_fifo").Queue(
            size, loads=packing.from_joined, dumps=packing.joined
        )

    def sender(self) -> Send:
        put = self.queue.put
        return lambda message: put(message, True, _FOREVER)

    def receiver(self) -> Receive:
        batch: list[Message] = []

        def receive(read: Callable[[Message], int]) -> int:
            if not batch:
                batch.extend(reversed(self.queue.get_many(timeout=_FOREVER)))
            return read(batch.pop())

        return receive


class Dejaq(Link):
    def create(self) -> Any:
        size = self.workload.depth * _room(self.workload)
        return import_module("dejaq").DejaQueue(size, name=self.place.parent.name + self.place.name)

    def receiver(self) -> Receive:
        get = self.queue.get
        return lambda read: get(callback=read)

    def close(self) -> None:
        self.queue.unlink()


class Zmq(Link):
    """Small tensors go as one frame, since each frame has a cost. Large ones go uncopied."""

    def _socket(self, kind: str) -> Any:
        socket = (zmq := import_module("zmq")).Context.instance().socket(getattr(zmq, kind))
        socket.hwm = self.workload.depth
        return socket

    def sender(self) -> Send:
        socket = self._socket("PUSH")
        socket.connect(f"ipc://{self.place}")
        if self.workload.bytes_each >= 64 * KIB:
            return lambda message: socket.send_multipart(packing.parts(message), copy=False)
        copy = self.workload.size < 64 * KIB
        return lambda message: socket.send(packing.joined(message), copy=copy)

    def receiver(self) -> Receive:
        socket = self._socket("PULL")
        socket.bind(f"ipc://{self.place}")
        if self.workload.bytes_each >= 64 * KIB:
            return lambda read: read(packing.from_parts(*socket.recv_multipart(copy=False)))
        copy = self.workload.size < 64 * KIB
        return lambda read: read(packing.from_joined(socket.recv(copy=copy)))


class Iceoryx2(Link):
    def _service(self) -> Any:
        iox = import_module("iceoryx2")
        iox.set_log_level(iox.LogLevel.Error)
        config = iox.config.default()
        config.global_cfg.root_path = iox.Path.new(str(self.place.parent))
        config.global_cfg.prefix = iox.FileName.new(self.place.parent.name)
        self.node = iox.NodeBuilder.new().config(config).create(iox.ServiceType.Ipc)
        return (
            self.node.service_builder(iox.ServiceName.new(self.place.name))
            .publish_subscribe(iox.Slice[ctypes.c_uint8])
            .payload_alignment(iox.Alignment.new(64))
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(self.workload.depth)
            .subscriber_max_borrowed_samples(1)
            .enable_safe_overflow(False)
            .open_or_create()
        )

    def sender(self) -> Send:
        room = _room(self.workload)
        publisher = (
            self._service()
            .publisher_builder()
            .initial_max_slice_len(room)
            .max_loaned_samples(1)
            .backpressure_strategy(
                import_module("iceoryx2").BackpressureStrategy.RetryUntilDelivered
            )
            .create()
        )
        slot = ctypes.c_uint8 * room

        def send(message: Message) -> None:
            sample = publisher.loan_slice_uninit(room)
            target, offset = memoryview(slot.from_address(sample.payload_ptr)).cast("B"), 0
            for part in packing.parts(message):
                source = memoryview(part).cast("B")
                target[offset : (offset := offset + len(source))] = source
            sample.assume_init().send()

        return send

    def receiver(self) -> Receive:
        poll = self._service().subscriber_builder().create().receive
        slot = ctypes.c_uint8 * _room(self.workload)

        def receive(read: Callable[[Message], int]) -> int:
            while (sample := poll()) is None:
                # Without this, a poller that shares a core with its sender holds that up.
                os.sched_yield()
            return read(packing.from_joined(slot.from_address(sample.payload_ptr)))

        return receive


LINKS: dict[str, type[Link]] = {
    "tensorhop": Tensorhop,
    "tensorhop-torch": Tensorhop,
    "drop-in": DropIn,
    "born-shared": Tensorhop,
    "torch.multiprocessing": Torch,
    "stdlib": Stdlib,
    "stdlib-pipe": Pipe,
    "faster-fifo": FasterFifo,
    "dejaq": Dejaq,
    "pyzmq": Zmq,
    "iceoryx2": Iceoryx2,
}
