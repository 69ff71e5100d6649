"""Counts devices where NVML does not load, and then forks. Argument: how many there are."""

import ctypes
import sys

import pytest
import tensorhop
from support import finish
from support.heap_probes import started

with pytest.raises(OSError):
    ctypes.CDLL("libnvidia-ml.so.1")
assert tensorhop.cuda.device_count() == int(sys.argv[1])
finish(started(tensorhop.cuda.set_device, 0))
