"""One message to every reader: a `Topic` beside a queue for each, ZeroMQ and iceoryx2.

    python benches/topic.py [--readers 8] [--rounds 1000]

A round ends when all the readers have answered, which in every way they do through one
`tensorhop.Queue`. The peers carry raw bytes, which their readers use where they lie. iceoryx2's
readers poll, which is its fastest way. A peer that is not installed is left out.
"""

import argparse
import contextlib
import ctypes
import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorhop
from tensorhop._cli.bench import packing

FORK = multiprocessing.get_context("fork")
MESSAGES = {
    "a step's input": (list(range(256)), [np.arange(1024)]),
    "a 1080p frame": ([], [np.ones(1080 * 1920 * 3, np.uint8)]),
}
TIMEOUT, IDLE_SECONDS = 60, 1.0

Send = Callable[[Any], object]
Receive = Callable[[], Any]


class Way:
    """It is made before the readers are forked, and the sender once they have all subscribed."""

    def __init__(self, readers: int, room: int, folder: Path) -> None:
        self.readers, self.room, self.folder = readers, room, folder
        self.topic, self.inboxes = tensorhop.Topic(), [tensorhop.Queue() for _ in range(readers)]


class Topic(Way):
    def sender(self) -> Send:
        return self.topic.publish

    def receiver(self, _number: int) -> Receive:
        return self.topic.subscribe().get


class Queues(Way):
    def sender(self) -> Send:
        return lambda message: [inbox.put(message) for inbox in self.inboxes]

    def receiver(self, number: int) -> Receive:
        return self.inboxes[number].get


class Zmq(Way):
    """A small message goes as one frame, and a large one uncopied."""

    def sender(self) -> Send:
        import zmq

        # A PUB socket that tells of each subscription, so that no reader misses the first message.
        socket = zmq.Context().socket(zmq.XPUB)
        socket.xpub_verbose, socket.linger = 1, 0
        socket.bind(f"ipc://{self.folder}/socket")
        for _ in range(self.readers):
            socket.recv()
        if self.room > 1 << 16:
            return lambda message: socket.send_multipart(packing.parts(message), copy=False)
        return lambda message: socket.send(packing.joined(message))

    def receiver(self, _number: int) -> Receive:
        import zmq

        socket = zmq.Context().socket(zmq.SUB)
        socket.subscribe(b"")
        socket.connect(f"ipc://{self.folder}/socket")
        if self.room > 1 << 16:
            return lambda: packing.from_parts(*socket.recv_multipart(copy=False))
        return lambda: packing.from_joined(socket.recv())


class Iceoryx2(Way):
    def service(self) -> Any:
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        config = iox.config.default()
        config.global_cfg.root_path = iox.Path.new(str(self.folder))
        config.global_cfg.prefix = iox.FileName.new(self.folder.name)
        self.node = iox.NodeBuilder.new().config(config).create(iox.ServiceType.Ipc)
        builder = self.node.service_builder(iox.ServiceName.new("topic"))
        builder = builder.publish_subscribe(iox.Slice[ctypes.c_uint8])
        builder = builder.max_nodes(self.readers + 1).max_subscribers(self.readers)
        return builder.payload_alignment(iox.Alignment.new(64)).open_or_create()

    def sender(self) -> Send:
        publisher = self.service().publisher_builder().initial_max_slice_len(self.room).create()
        slot = ctypes.c_uint8 * self.room

        def send(message: Any) -> None:
            sample = publisher.loan_slice_uninit(self.room)
            rest = memoryview(slot.from_address(sample.payload_ptr)).cast("B")
            for part in (memoryview(each).cast("B") for each in packing.parts(message)):
                rest[: len(part)] = part
                rest = rest[len(part) :]
            sample.assume_init().send()

        return send

    def receiver(self, _number: int) -> Receive:
        poll, slot = (
            self.service().subscriber_builder().create().receive,
            ctypes.c_uint8 * self.room,
        )

        def receive() -> Any:
            while (sample := poll()) is None:
                os.sched_yield()
            self.borrowed = sample
            return packing.from_joined(slot.from_address(sample.payload_ptr))

        return receive


# Each with the module that it needs.
WAYS = {
    "`tensorhop.Topic`": (Topic, "tensorhop"),
    "a `tensorhop.Queue` for each": (Queues, "tensorhop"),
    "ZeroMQ": (Zmq, "zmq"),
    "iceoryx2, polling": (Iceoryx2, "iceoryx2"),
}


def read(way: Any, number: int, answers: tensorhop.Queue) -> None:
    receive = way.receiver(number)
    answers.put(None)
    while True:
        answers.put(int(receive()[1][0][-1]))


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def measure(way: Any, message: Any, rounds: int) -> tuple[float, float]:
    """The median seconds of a round, and the share of a core that an idle reader takes."""
    answers, times = tensorhop.Queue(), []
    with contextlib.ExitStack() as stack:
        for number in range(way.readers):
            (reader := FORK.Process(target=read, args=(way, number, answers))).start()
            stack.callback(reader.join)
            stack.callback(reader.kill)
            answers.get(timeout=TIMEOUT)
        send = way.sender()
        for number in range(rounds):
            message[1][0][-1] = number % 256
            began = time.perf_counter()
            send(message)
            got = [answers.get(timeout=TIMEOUT) for _ in range(way.readers)]
            times.append(time.perf_counter() - began)
            assert got == [number % 256] * way.readers
        before = cpu_seconds(reader.pid)
        time.sleep(IDLE_SECONDS)
        return statistics.median(times), (cpu_seconds(reader.pid) - before) / IDLE_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--readers", type=int, default=max(len(os.sched_getaffinity(0)) // 2, 2))
    parser.add_argument("--rounds", type=int, default=1000)
    options = parser.parse_args()
    print(f"{options.readers} readers. Medians of {options.rounds} rounds.\n")
    print("| message | way | a round (µs) | against the topic | an idle reader's CPU |")
    print("|---|---|---:|---:|---:|")
    for title, message in MESSAGES.items():
        baseline, room = None, len(packing.joined(message))
        for name, (cls, module) in WAYS.items():
            if not importlib.util.find_spec(module):
                print(f"| {title} | {name} | not installed | | |")
                continue
            with tempfile.TemporaryDirectory(prefix="topic-bench-") as place:
                folder = Path(place)
                try:
                    seconds, idle = measure(
                        cls(options.readers, room, folder), message, options.rounds
                    )
                finally:
                    # iceoryx2's readers were killed, and have left their files.
                    for file in Path("/dev/shm").glob(f"{folder.name}*"):
                        file.unlink(missing_ok=True)
            baseline = baseline or seconds
            figures = f"{seconds * 1e6:.0f} | {seconds / baseline:.1f}x | {idle:.2%}"
            print(f"| {title} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
