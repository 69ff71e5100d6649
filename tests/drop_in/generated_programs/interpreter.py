"""Runs programs on one module: python -m drop_in.generated_programs.interpreter MODULE

Each line of input is a program in JSON, and each line of output its record: for every step, what
the step returned and which variables have changed since the last look. A step that fails ends the
record with an error, and whoever started the interpreter must then end its process group.

This process only conducts. It tells the program's processes what to do through pipes that carry
plain JSON, so the module under test has no part in the record.
"""

import collections
import ctypes
import functools
import gc
import importlib
import json
import math
import multiprocessing.connection
import os
import sys
import traceback
import types
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import torch
from support import DEADLINE, finish, wait_until

from .model import MAX_PROCESSES, Model, leaves

standard = multiprocessing.get_context("fork")
# Looking at every variable is slow. What other steps do is still there after the next of these.
CAN_OVERWRITE = {"write", "send", "call", "rebind"}


def is_tensor(obj):
    return isinstance(obj, torch.Tensor)


def describe(obj):
    """All that is compared. It reads a copy, since `.numpy()` would leave a mark on the storage."""
    found = {"type": type(obj).__name__, "dtype": str(obj.dtype), "shape": list(obj.shape)}
    if is_tensor(obj):
        found.update(strides=obj.stride(), offset=obj.storage_offset(), grad=obj.requires_grad)
        flat = torch.empty(obj.numel(), dtype=obj.dtype)
        flat.view(obj.shape).copy_(obj.detach())
        raw = flat.view(torch.uint8).numpy() if obj.numel() else b""
    else:
        found.update(writable=obj.flags.writeable)
        raw = flat = obj.flatten()
    return {**found, "checksum": zlib.crc32(raw), "starts": str(flat[:4].tolist())}


def make(how, dtype, shape, value):
    numbers = (np.arange(math.prod(shape)) + value).reshape(shape)
    numbers = np.array(numbers % (2 if dtype == "bool" else 101))
    if how == "array":
        return numbers.astype(dtype)
    tensor = torch.tensor(numbers).to(getattr(torch, dtype))
    return as_parameter(tensor) if how == "parameter" else tensor


def as_parameter(tensor):
    return torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point())


def view(obj, how):
    library = torch if is_tensor(obj) else np
    if is_tensor(obj) and obj.requires_grad and how != "data":
        # Its views would not be leaves, and those cannot be sent.
        obj = obj.detach()
    match how:
        case "tail":
            return obj[len(obj) // 2 :]
        case "none":
            return obj[:0]
        case "row":
            return obj[-1, ...]
        case "alternate":
            return obj[..., ::2]
        case "transpose":
            return obj.swapaxes(0, -1)
        case "reshape":
            return obj.reshape(-1) if obj.ndim > 1 else obj.reshape(2, -1)
        case "expand":
            return library.broadcast_to(obj, (3, *obj.shape))
        case "as integers":
            return obj.view(getattr(library, f"int{8 * obj.itemsize}"))
        case "as bytes":
            return obj.view(library.uint8)
        case "detach":
            return obj.detach()
        case "data":
            return obj.data
        case "parameter":
            return as_parameter(obj.detach())
        case "reverse":
            return obj[::-1]
        case "read-only":
            frozen = obj.view()
            frozen.flags.writeable = False
            return frozen


def convert(obj, do, how):
    # DLPack keeps the tensor and not its storage, so it gets a tensor that is never rebound.
    if is_tensor(obj) and (obj.requires_grad or how == "from_dlpack"):
        obj = obj.detach()
    return obj.numpy() if how == "numpy" else getattr(np if do == "to array" else torch, how)(obj)


def write(obj, how, value):
    is_bool = "bool" in str(obj.dtype)
    place = tuple(value % size for size in obj.shape) if how == "one" else ...
    with torch.no_grad(), np.errstate(all="ignore"):
        if how != "add":
            obj[place] = bool(value % 2) if is_bool else value
        elif is_bool:
            obj ^= True
        else:
            obj += value


def pack(message, variables):
    if isinstance(message, dict):
        return variables[message["of"]]
    container, *children = message
    items = {f"k{index}": pack(child, variables) for index, child in enumerate(children)}
    return {
        "list": list(items.values()),
        "tuple": tuple(items.values()),
        "dict": items,
        "OrderedDict": collections.OrderedDict(items),
        "object": types.SimpleNamespace(**items),
    }[container]


def unpack(obj):
    """The tensors and arrays in a message, and the types of its containers."""
    if is_tensor(obj) or isinstance(obj, np.ndarray):
        return [obj], "."
    items = vars(obj) if isinstance(obj, types.SimpleNamespace) else obj
    parts = [unpack(item) for item in (items.values() if isinstance(items, dict) else items)]
    outline = f"{type(obj).__name__}({' '.join(outline for _, outline in parts)})"
    return [leaf for found, _ in parts for leaf in found], outline


def work(message, value):
    """A pool's task: it reports what arrived, writes to it, and sends it back."""
    found, _ = unpack(message)
    seen = [describe(obj) for obj in found]
    for obj in found:
        if math.prod(obj.shape) and (is_tensor(obj) or obj.flags.writeable):
            write(obj, "one", value)
    return message, seen


def on_threads(*calls):
    """Run the calls at once, each on a new thread."""
    threads = [ThreadPoolExecutor(1) for _ in calls]
    futures = [thread.submit(call) for thread, call in zip(threads, calls, strict=True)]
    results = [future.result() for future in futures]
    for thread in threads:
        thread.shutdown()
    return results


class Transports:
    """One of each, which all processes of a program inherit. One step uses them at a time."""

    def __init__(self, context, managed_queue, managed_dict):
        self.dict = managed_dict
        self.pipes = {"Pipe": context.Pipe(), "standard Pipe": standard.Pipe(duplex=False)}
        self.queues = {
            "Queue": context.Queue(),
            "JoinableQueue": context.JoinableQueue(),
            "SimpleQueue": context.SimpleQueue(),
            "Manager.Queue": managed_queue,
            "standard Queue": standard.Queue(),
        }

    def put(self, how, number, obj):
        if how in self.queues:
            self.queues[how].put((number, obj))
        elif how in self.pipes:
            self.pipes[how][1].send((number, obj))
        else:
            self.dict[number] = obj

    def get(self, how, count):
        """The messages in the order of their numbers, whichever thread was first."""
        if how == "Manager.dict":
            wait_until(lambda: len(self.dict) == count, "the arrival of every message")
            return [self.dict.pop(number) for number in range(count)]
        take = self.queues[how].get if how in self.queues else self.pipes[how][0].recv
        arrived = dict(take() for _ in range(count))
        return [arrived[number] for number in range(count)]


class Member:
    """One process of a program. A fork goes on with its copy of this object."""

    def __init__(self, context, transports, lines):
        self.context, self.transports, self.lines = context, transports, lines
        self.variables, self.children, self.pools = {}, {}, {}

    def serve(self, number):
        self.number = number
        for conductors_end, _ in self.lines:
            conductors_end.close()
        line = self.lines[number][1]
        line.send_bytes(json.dumps({"result": os.getpid()}).encode())
        while order := json.loads(line.recv_bytes()):
            try:
                answer = {"result": getattr(self, order[0])(order[1])}
            except Exception:  # noqa: BLE001
                answer = {"error": traceback.format_exc()}
            line.send_bytes(json.dumps(answer).encode())
        for (owner, how), pool in self.pools.items():
            if owner == number and how == "ProcessPoolExecutor":
                pool.shutdown()
            elif owner == number:
                pool.close()
                pool.join()

    def look(self, names):
        first_names = {}
        return {
            name: {**describe(obj), "is": first_names.setdefault(id(obj), name)}
            for name in names
            for obj in [self.variables[name]]
        }

    def take(self, step):
        if step.get("thread"):
            return on_threads(lambda: self._take(step))[0]
        return self._take(step)

    def _take(self, step):
        variables, how = self.variables, step.get("how")
        old = variables.get(step.get("of"))
        match step["do"]:
            case "make":
                variables[step["new"]] = make(how, step["dtype"], step["shape"], step["value"])
            case "view":
                variables[step["new"]] = view(old, how)
            case "clone":
                variables[step["new"]] = old.detach().clone() if is_tensor(old) else old.copy()
            case "to array" | "to tensor":
                variables[step["new"]] = convert(old, step["do"], how)
            case "share":
                (old if how == "tensor" else old.untyped_storage()).share_memory_()
            case "is_shared":
                return old.is_shared()
            case "rebind":
                old.data = variables[step["source"]].data
            case "write":
                write(old, how, step["value"])
            case "drop":
                del variables[step["of"]]
            case "call":
                return self._call(step)
            case "fork":
                child = self.context.Process(target=self.serve, args=(step["child"],))
                self.children[step["child"]] = child
                child.start()
            case "join":
                finish(self.children.pop(step["child"]))

    def _call(self, step):
        key = self.number, step["how"]
        tasks = [pack(message, self.variables) for message in step["messages"]]
        task = functools.partial(work, value=step["value"])
        # One worker, because two tasks may write to the same memory.
        if key not in self.pools:
            self.pools[key] = {
                "Pool": lambda: self.context.Pool(1),
                "standard Pool": lambda: standard.Pool(1),
                "ProcessPoolExecutor": lambda: ProcessPoolExecutor(1, mp_context=self.context),
            }[step["how"]]()
        # And one task at a time, or the second would be pickled while the first one writes.
        results = [result for each in tasks for result in self.pools[key].map(task, [each])]
        outlines = self._keep(step, [message for message, _ in results])
        return [outlines, [seen for _, seen in results]]

    def send(self, step):
        puts = [
            functools.partial(self.transports.put, step["how"], n, pack(message, self.variables))
            for n, message in enumerate(step["messages"])
        ]
        if step["thread"]:
            on_threads(*puts)
        else:
            for put in puts:
                put()

    def receive(self, step):
        return self._keep(step, self.transports.get(step["how"], len(step["messages"])))

    def send_to_itself(self, step):
        # A pipe blocks its writer until somebody reads.
        return on_threads(lambda: self.send(step), lambda: self.receive(step))[1]

    def _keep(self, step, arrived):
        outlines = []
        for message, obj in zip(step["messages"], arrived, strict=True):
            found, outline = unpack(obj)
            names = [leaf["new"] for leaf in leaves(message)]
            self.variables.update(zip(names, found, strict=True))
            outlines.append(outline)
        return outlines


class Failed(Exception):
    """A process of the program raised, died or hung."""


def pidfd_open(pid):
    """conda-forge's Python lacks `os.pidfd_open`. The number is the same on x86-64 and aarch64."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).syscall(434, pid, 0)) < 0:
        raise OSError(ctypes.get_errno(), f"process {pid} cannot be watched")
    return descriptor


class Conductor:
    """Runs one program."""

    def __init__(self, context, transports):
        self.lines = [multiprocessing.connection.Pipe() for _ in range(MAX_PROCESSES)]
        self.model, self.seen, self.exits = Model(), {}, {}
        self.first = context.Process(target=Member(context, transports, self.lines).serve, args=[0])

    def run(self, steps):
        record = []
        try:
            self.first.start()
            self._greet(0)
            for step in steps:
                self.model.apply(step)
                result = self._take(step)
                must_look = step["do"] in CAN_OVERWRITE or step is steps[-1]
                record.append({"result": result, "changes": self._changes() if must_look else {}})
            for child in sorted(self.model.processes, reverse=True)[:-1]:
                self._take({"at": self.model.parents[child], "do": "join", "child": child})
            self._dismiss(0)
            self.first.join(DEADLINE)
            if self.first.exitcode != 0:
                raise Failed(f"process 0 ended with {self.first.exitcode}")
        except Failed as error:
            record.append({"error": str(error)})
        return record

    def _take(self, step):
        at = step["at"]
        if step["do"] == "send":
            if step["to"] == at:
                return self._ask({at: ["send_to_itself", step]})[at]
            # Nothing else happens until it has arrived, since PyTorch's queues pickle late.
            return self._ask({at: ["send", step], step["to"]: ["receive", step]})[step["to"]]
        if step["do"] == "join":
            self._dismiss(step["child"])
        result = self._ask({at: ["take", step]})[at]
        if step["do"] == "fork":
            self._greet(step["child"])
        return result

    def _changes(self):
        """Look at every variable of every process, and return those that differ from before."""
        found = self._ask(
            {at: ["look", list(self.model.usable(at))] for at in self.model.processes}
        )
        before = self.seen
        self.seen = {f"{at}.{name}": each for at in found for name, each in found[at].items()}
        return {key: each for key, each in self.seen.items() if before.get(key) != each}

    def _greet(self, at):
        self.exits[pidfd_open(self._answers([at])[at])] = at

    def _dismiss(self, at):
        (descriptor,) = [descriptor for descriptor, owner in self.exits.items() if owner == at]
        del self.exits[descriptor]
        os.close(descriptor)
        self.lines[at][0].send_bytes(b"null")

    def _ask(self, orders):
        for at, order in orders.items():
            self.lines[at][0].send_bytes(json.dumps(order).encode())
        return self._answers(orders)

    def _answers(self, processes):
        waiting, results = {self.lines[at][0]: at for at in processes}, {}
        while waiting:
            ready = multiprocessing.connection.wait([*waiting, *self.exits], DEADLINE)
            if not ready:
                raise Failed(f"no answer from processes {list(waiting.values())} in {DEADLINE} s")
            if ready[0] in self.exits:
                raise Failed(f"process {self.exits[ready[0]]} died")
            at, answer = waiting.pop(ready[0]), json.loads(ready[0].recv_bytes())
            if "error" in answer:
                raise Failed(f"in process {at}: {answer['error']}")
            results[at] = answer["result"]
        return results


def main(module):
    # A fork after parallel work hangs in OpenMP.
    torch.set_num_threads(1)
    context = importlib.import_module(module).get_context("fork")
    # Or each fork's collector would touch, and so copy, every object of PyTorch.
    gc.freeze()
    with context.Manager() as manager:
        managed = manager.Queue(), manager.dict()
        for line in sys.stdin:
            record = Conductor(context, Transports(context, *managed)).run(json.loads(line))
            assert module != "torch.multiprocessing" or "tensorhop" not in sys.modules
            print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
