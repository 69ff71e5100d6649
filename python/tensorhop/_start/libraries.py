"""The libraries that a template may import, and what each draws afresh in a new process.

tests/libraries/test_warm_children.py vets them: whatever differs between two real children must
differ between two warm ones, and all else must be as in a real one.
"""

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

# A child that imports none of these is quick to spawn, and is left alone.
HEAVY = (
    *("numpy", "scipy", "pandas", "pyarrow", "sklearn", "torch", "torchvision", "transformers"),
    *("datasets", "lightning", "pytorch_lightning", "gymnasium", "stable_baselines3", "dask"),
)
# What programs often import among those.
LIGHT = (
    *("PIL", "accelerate", "cloudpickle", "dill", "filelock", "fsspec", "huggingface_hub"),
    *("joblib", "packaging", "psutil", "safetensors", "sympy", "tokenizers"),
    *("torchmetrics", "tqdm", "typing_extensions", "yaml"),
)
# Importing one of these acts on the terminal, the screen or the program's own module.
_UNSAFE_STANDARD = frozenset(
    ("antigravity", "this", "readline", "rlcompleter", "idlelib", "tkinter", "turtle", "test")
)
_VETTED = frozenset((*HEAVY, *LIGHT, "tensorhop", *sys.stdlib_module_names)) - _UNSAFE_STANDARD
# pyarrow's allocator starts this one, and copes with its absence after a fork.
HARMLESS_THREADS = (b"jemalloc_bg_thd",)
_STANDARD = os.path.dirname(os.__file__)
_OURS = os.path.dirname(os.path.dirname(__file__))
_STARTUP = os.path.join(os.path.dirname(_OURS), "_tensorhop_startup.py")


def top_level(name: str) -> str:
    return name.partition(".")[0]


def is_vetted(name: str) -> bool:
    return top_level(name) in _VETTED


def is_installed(path: str) -> bool:
    """Whether it is Python's, tensorhop's or an installed package's, and so not the program's."""
    path = os.path.normpath(path) + os.sep
    if path.startswith((_STANDARD + os.sep, _OURS + os.sep, _STARTUP + os.sep)):
        return True
    return "/site-packages/" in path or "/dist-packages/" in path


def is_of_a_vetted_package(shared_library: str) -> bool:
    """Whether it is Python's, NVIDIA's, or lies in a vetted package or that one's `.libs`."""
    _, found, inner = shared_library.rpartition("-packages/")
    if found and top_level(inner.partition("/")[0]) in (*_VETTED, "nvidia", "pillow"):
        return True
    is_driver = os.path.basename(shared_library).startswith(("libcuda", "libnvidia-"))
    return is_driver or (not found and is_installed(shared_library))


def is_a_tool_preloaded() -> bool:
    """A profiler in `LD_PRELOAD` writes its results in a destructor. An allocator has none."""
    paths = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    return any("malloc" not in os.path.basename(path) for path in paths)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Nearly all that an import makes is kept, so collecting it is a waste, then or soon after."""
    thresholds = gc.get_threshold()
    # What is there already keeps its order, which is that of its finalizers.
    gc.collect(1)
    gc.set_threshold(1 << 30)
    try:
        yield
    finally:
        # These two move every object to the oldest generation, without a look at any.
        gc.freeze()
        gc.unfreeze()
        gc.set_threshold(*thresholds)


def state() -> object:
    """What a program can change without a call that `watch.py` sees: Cython's calls are silent."""
    mtrand: Any = sys.modules.get("numpy.random.mtrand")
    return mtrand and (mtrand.get_state()[1][:4].tolist(), mtrand.get_state()[2])


def seeds() -> list[object]:
    """Those of the libraries' own generators. Two processes differ, unless an import sets one."""
    torch: Any = sys.modules.get("torch")
    return [state(), torch and str(torch.default_generator.initial_seed())]


def renew_logging(logging: Any) -> None:
    logging._startTime = time.time_ns() if isinstance(logging._startTime, int) else time.time()


def _renew_numpy(mtrand: Any) -> None:
    if hasattr(mtrand, "set_bit_generator"):
        mtrand.set_bit_generator(type(mtrand.get_bit_generator())())
    else:
        mtrand.seed()


def _renew_torch(torch: Any) -> None:
    torch.default_generator.seed()


def _renew_psutil(psutil: Any) -> None:
    """The first `cpu_percent()` measures from the import."""
    for name in ("_last_cpu_times", "_last_per_cpu_times"):
        times = psutil.cpu_times(percpu="per" in name)
        for old in (getattr(psutil, name), getattr(psutil, f"{name}_2")):
            if isinstance(old, dict):
                old.update(dict.fromkeys(old, times))


def _renew_sympy(symbol: Any) -> None:
    symbol.Dummy._base_dummy_index = symbol.Dummy._prng.randint(10**6, 9 * 10**6)


def _renew_session(hub: Any) -> None:
    if hasattr(hub, "SESSION_ID"):
        hub.SESSION_ID = sys.modules["uuid"].uuid4().hex


def _renew_process(process: Any) -> None:
    """`multiprocess` is a copy of `multiprocessing`, which `datasets` uses."""
    process.current_process().authkey = os.urandom(32)
    sys.modules["__mp_main__"] = sys.modules["__main__"]


def _renew_link_ids(style: Any) -> None:
    if hasattr(style, "_id_generator"):
        style._id_generator = style.count(style.getrandbits(24))


def _renew_state_keys(contract: Any) -> None:
    contract.STATE_KEY = contract.generate_state_key()
    contract.REGISTRY_KEY = contract.generate_state_key()


# A template refuses an import that asks for the pid or for random bytes, but for these three kinds.
# The modules whose draws are made again in each child.
RENEWALS: dict[str, Callable[[Any], None]] = {
    "multiprocess.process": _renew_process,
    "numpy.random.mtrand": _renew_numpy,
    "psutil": _renew_psutil,
    "rich.style": _renew_link_ids,
    "sympy.core.symbol": _renew_sympy,
    "torch": _renew_torch,
    "torch.distributed._composable.contract": _renew_state_keys,
    "transformers.utils.hub": _renew_session,
}
# The one of them that takes a number from `random`'s own generator.
DRAWS_ONE_NUMBER = "rich.style"
# Those that keep nothing of the answer, or only an example in a docstring or an unused default.
FORGETFUL = (
    *("dask.system", "joblib._multiprocessing_helpers", "psutil._pslinux"),
    "scipy.stats._new_distributions",
    *(f"sklearn.ensemble._hist_gradient_boosting.{name}" for name in ("grower", "splitting")),
)
# Those that notice a new pid by themselves, whoever calls them.
SELF_CHECKING = (
    *("filelock._api", "filelock._core._fork", "filelock._read_write"),
    *("fsspec.spec", "multiprocessing.heap", "tempfile"),
)
