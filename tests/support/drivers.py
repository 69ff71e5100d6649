"""Making an older driver out of the fake one, or out of this machine's."""

import os
from pathlib import Path

# What drivers 525 to 550 lack. It came with CUDA 12.5.
NEWER_FUNCTIONS = ("cuCtxRecordEvent",)


def found_first(folder):
    """The environment in which the libraries of that folder hide this machine's."""
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}


def without(functions, driver, folder):
    """Put a copy of a driver in `folder`, in which the loader finds none of those functions."""
    content = Path(driver).read_bytes()
    for function in functions:
        name = function.encode() + b"\0"
        assert name in content, f"the driver has no {function}"
        content = content.replace(name, name.replace(b"cu", b"no", 1))
    (folder / "libcuda.so.1").write_bytes(content)
