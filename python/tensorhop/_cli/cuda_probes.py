"""The doctor's checks of CUDA. They call the driver themselves, so they need no framework."""

import ctypes
import functools
import importlib.util
import itertools
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from .. import BadForkError, Queue, _native, cuda
from .._frameworks import GENERIC
from . import support
from .isolation import Call, Failure
from .probes import BYTE, PATTERN, SECONDS, Outcome, expect, shared_bytes

# What `cuInit` answers from the toolkit's stub library, and on a machine without a device.
_NO_GPU = (34, 100)
_COUNT = c_size_t(len(PATTERN))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = c_char_p(b"an unknown error")
        _library().cuGetErrorName(status, byref(name))
        raise Failure(f"{function} failed with {(name.value or b'no name').decode()} ({status})")


def _address(tensor: Any) -> int:
    return int(tensor._extent[0])


def _write(address: int, data: bytes) -> None:
    _call("cuMemcpyHtoD_v2", c_void_p(address), data, _COUNT)
    # From pageable memory, that call may return before the data is on the device.
    _call("cuCtxSynchronize")


def _read(address: int) -> bytes:
    data = ctypes.create_string_buffer(len(PATTERN))
    _call("cuMemcpyDtoH_v2", data, c_void_p(address), _COUNT)
    return data.raw


def _private_tensor(device: int = 0) -> tuple[int, _native.View]:
    """The pattern in memory such as a framework's allocator gives. The process's end frees it."""
    cuda.set_device(device)
    memory = c_void_p()
    _call("cuMemAlloc_v2", byref(memory), c_size_t(2 << 20))
    address = memory.value or 0
    _write(address, PATTERN)
    shape = [len(PATTERN)]
    view = _native.View(memory, address, shape, None, BYTE, framework=GENERIC, device=device)
    return address, view


def driver() -> Outcome:
    try:
        status = _library().cuInit(0)
    except OSError:
        return "skipped", "no NVIDIA driver; CPU tensors need none"
    if status in _NO_GPU:
        return "skipped", "a driver, but no visible GPU; CPU tensors need none"
    _call("cuInit", 0)
    version, count, device, name = c_int(), c_int(), c_int(), ctypes.create_string_buffer(256)
    _call("cuDriverGetVersion", byref(version))
    _call("cuDeviceGetCount", byref(count))
    _call("cuDeviceGet", byref(device), 0)
    _call("cuDeviceGetName", name, len(name), device)
    cuda.set_device(0)
    release = version.value // 1000, version.value % 1000 // 10
    detail = (
        f"CUDA {support.dotted(release)}, {count.value} visible; "
        f"trying device 0, {name.value.decode(errors='replace')}"
    )
    if (counted := cuda.device_count()) != count.value:
        return "warning", f"{detail}; but NVML counts {counted}"
    if release < support.OLDEST_CUDA:
        return "warning", f"{detail}; but that driver is older than any that is supported"
    if release < support.FULL_CUDA:
        detail += "; with this driver a thread waits for the device before memory is used again"
    return "ok", detail


def _reverse(queue: Queue) -> None:
    cuda.set_device(0)
    tensor = queue.get(timeout=SECONDS)
    expect(_read(_address(tensor)) == PATTERN, "the receiver read other values than were sent")
    _write(_address(tensor), PATTERN[::-1])


def _send_copy(queue: Queue) -> None:
    queue.put(_private_tensor()[1])


def _have_reversed(tensor: Any, address: int) -> None:
    queue = Queue()
    queue.put(tensor)
    with Call("spawn", _reverse, queue) as receiver:
        receiver.result(SECONDS)
    expect(_read(address) == PATTERN[::-1], "the receiver's writes were not seen")


def pool() -> Outcome:
    cuda.set_device(0)
    queue = Queue()
    with Call("spawn", _send_copy, queue) as sender:
        sender.result(SECONDS)
    copy = queue.get(timeout=SECONDS)
    expect(_read(_address(copy)) == PATTERN, "a copy arrived with other values")
    tensor = shared_bytes(len(PATTERN), device=0)
    _write(_address(tensor), PATTERN)
    _have_reversed(tensor, _address(tensor))
    return "ok", "a copy outlived its sender, and a second process wrote to a shared tensor"


def loan() -> Outcome:
    address, view = _private_tensor()
    lent = _native.lend(view)
    if lent is None:
        return "warning", "the driver does not export cudaMalloc memory, so share() copies it"
    _have_reversed(lent, address)
    return "ok", "cudaMalloc memory was shared in place with a second process"


def _context(device: int) -> c_void_p:
    cuda.set_device(device)
    context = c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    return context


def _copy(to: tuple[int, int], source: tuple[int, int]) -> None:
    """Each side is an address and its device. Leaves the target's device current."""
    source_context, context = _context(source[1]), _context(to[1])
    sides = c_void_p(to[0]), context, c_void_p(source[0]), source_context
    _call("cuMemcpyPeerAsync", *sides, _COUNT, None)
    _call("cuCtxSynchronize")


def _round_trip(first: int, second: int) -> None:
    """Copy a received tensor to another GPU and back, changing it there."""
    queue, pair = Queue(), f"from GPU {first} to GPU {second}"
    queue.put(_private_tensor(first)[1])
    received, (there, _) = queue.get(timeout=SECONDS), _private_tensor(second)
    _write(there, bytes(len(PATTERN)))
    _copy((there, second), (_address(received), first))
    expect(_read(there) == PATTERN, f"a copy {pair} gave other values")
    _write(there, PATTERN[::-1])
    _copy((_address(received), first), (there, second))
    expect(_read(_address(received)) == PATTERN[::-1], f"a copy {pair} and back gave other values")


def _round_trip_in_torch(torch: Any, first: int, second: int) -> None:
    """PyTorch has a way for each layout: a copy by the driver, or a kernel on the source's GPU."""
    queue, values = Queue(), torch.arange(1024)
    queue.put(values.to(first))
    received = queue.get(timeout=SECONDS)
    for part in slice(None), slice(None, None, 2):
        received[part].copy_(received[part].to(second) + 1)
        values[part] += 1
    is_right = torch.equal(received.cpu(), values)
    expect(is_right, f"PyTorch's copies between GPUs {first} and {second} gave other values")


def pairs() -> Outcome:
    every = list(itertools.permutations(range(cuda.device_count()), 2))
    if not every:
        return "skipped", "only one GPU is visible"
    torch: Any = importlib.util.find_spec("torch") and importlib.import_module("torch")
    has_torch = bool(torch) and torch.cuda.is_available()
    for pair in every:
        _round_trip(*pair)
        if has_torch:
            _round_trip_in_torch(torch, *pair)
    detail = f"a received tensor went to each other GPU and back, for {len(every) // 2} pair(s)"
    return "ok", detail + ", in PyTorch too" * has_torch


def pinning() -> Outcome:
    address, _ = _private_tensor()
    tensor = shared_bytes(len(PATTERN), pinning=2)
    # Only registered memory has an address on the device.
    if _library().cuMemHostGetDevicePointer_v2(byref(c_void_p()), c_void_p(_address(tensor)), 0):
        return "warning", "the driver does not register shared memory, so tensors stay pageable"
    _call("cuMemcpyDtoH_v2", c_void_p(_address(tensor)), c_void_p(address), _COUNT)
    expect(bytes(memoryview(tensor)) == PATTERN, "a copy into pinned memory gave other values")
    return "ok", "shared memory was pinned, and the device copied into it"


def _can_use_cuda() -> bool:
    try:
        cuda.set_device(0)
    except BadForkError:
        return False
    return True


def _fork_can_use_cuda() -> bool:
    with Call("fork", _can_use_cuda) as child:
        return bool(child.result(SECONDS))


def fork_safety() -> Outcome:
    count = cuda.device_count()
    expect(not _native.cuda_is_initialised(), "CUDA is initialised as soon as Python has started")
    if not count:
        return "ok", "importing and counting devices leave CUDA alone"
    expect(_fork_can_use_cuda(), "a child forked before any use of CUDA could not use it")
    _call("cuInit", 0)
    expect(not _fork_can_use_cuda(), "a child forked after cuInit was not refused")
    return "ok", "a child forked before cuInit can use CUDA; one forked after gets BadForkError"
