"""Forks before the driver is loaded, and again at once after another library has initialised it."""

import ctypes
import os

# With a second thread, as NumPy's, each fork would look for the driver anyway.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import tensorhop
from support.heap_probes import raises

assert len(os.listdir("/proc/self/task")) == 1
for _ in range(2):
    os.waitpid(os.fork() or os._exit(0), 0)
assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
else:
    with raises(tensorhop.BadForkError):
        tensorhop.cuda.set_device(0)
