"""One adapter for each framework. None is imported before one of its tensors turns up."""

import contextlib
import copyreg
import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol, cast

from .. import _imports, _native
from .._errors import TensorhopError
from .._native import SendPolicy
from .unserved import Unserved

# How a message names the type that a tensor arrives as. Rust sends UNSTATED.
UNSTATED, TORCH, NUMPY, CUPY, JAX, NUMBA, GENERIC, BUFFER = range(8)
_MODULES = (
    "_frameworks.unstated",
    "_torch.adapter",
    "_frameworks.numpy",
    "_frameworks.cupy",
    "_frameworks.jax",
    "_frameworks.numba",
    "_frameworks.generic",
    "_frameworks.buffer",
)
# Where each framework's base classes are, once the program has imported it.
_CLASSES = (
    (TORCH, "torch", "Tensor"),
    (TORCH, "torch", "UntypedStorage"),
    (NUMPY, "numpy", "ndarray"),
    (CUPY, "cupy", "ndarray"),
    (JAX, "jax", "Array"),
    (NUMBA, "numba.cuda.cudadrv.devicearray", "DeviceNDArray"),
)


class Sending:
    """One message that is being pickled."""

    root: object = None

    def __init__(self, policy: SendPolicy) -> None:
        self.policy = policy
        # For an adapter to keep something for the length of the message.
        self.notes: dict[str, Any] = {}


class Adapter(Protocol):
    """What each module of this package has, and `_torch.adapter` too.

    One whose tensors can be written to also has `copy_of` and `has_same_bits`, for the pickler.
    """

    NUMBER: int
    # A native fast path, or a function from `_native.Array` to the framework's tensor.
    builder: Any

    def reader(self, cls: type) -> Any:
        """A native fast path, a function from a tensor to its `_native.View` or None, or None."""

    def take_apart(self, obj: Any, sending: Sending) -> Any:
        """A pickle reduction that leads to plain tensors; None if `obj` is to go as it is."""

    def lies_in_shared_memory(self, obj: Any, policy: SendPolicy) -> bool:
        """Whether `obj` is shared already, as `policy` counts that."""

    def share(self, tensors: list[Any]) -> list[Any]:
        """The shared tensor for each of `tensors`, which may be the same object."""


@functools.cache
def for_number(number: int) -> Adapter:
    try:
        return cast(Adapter, _imports.load(_MODULES[number]))
    except (TensorhopError, AttributeError) as error:
        if number != TORCH:
            raise
        return cast(Adapter, Unserved(number, error))


def preload() -> None:
    """Load the commonest adapters ahead of their first use, each once its framework is there."""

    def load(number: int, _module: object = None) -> None:
        # One that cannot load says why when one of its tensors is sent.
        with contextlib.suppress(Exception):
            for_number(number)

    load(BUFFER)
    load(GENERIC)
    _imports.when_imported("numpy", functools.partial(load, NUMPY))
    _imports.when_imported("torch", functools.partial(load, TORCH))


@functools.lru_cache(4096)
def for_type(cls: type) -> Adapter | None:
    for number, module, name in _CLASSES:
        if getattr(sys.modules.get(module), name, None) in cls.__mro__:
            return for_number(number)
    # JAX's concrete class is only a virtual subclass of `jax.Array`.
    if str(cls.__module__).startswith("jaxlib.") and hasattr(cls, "__dlpack__"):
        return for_number(JAX)
    if (
        cls is _native.View
        or hasattr(cls, "__cuda_array_interface__")
        or hasattr(cls, "__dlpack__")
    ):
        return for_number(GENERIC)
    return None


def for_object(obj: object) -> Adapter | None:
    cls: type = type(obj)
    adapter = for_type(cls)
    if adapter is None and cls.__dictoffset__ and not isinstance(obj, type):
        # Read this way, no `__getattr__` of the object runs.
        try:
            attributes = object.__getattribute__(obj, "__dict__")
        except AttributeError:
            return None
        return for_number(GENERIC) if "__cuda_array_interface__" in attributes else None
    return adapter


def has_own_reducer(cls: type) -> bool:
    """Whether the program, rather than PyTorch, has registered how to pickle this type."""
    reduction = sys.modules.get("multiprocessing.reduction")
    registered = reduction.ForkingPickler._extra_reducers if reduction else {}
    reducer = registered.get(cls) or copyreg.dispatch_table.get(cls)
    module = getattr(reducer, "__module__", None)
    return reducer is not None and module != "torch.multiprocessing.reductions"


def is_left_to_the_program(adapter: Adapter, obj: object, policy: SendPolicy) -> bool:
    """Whether the program has a reducer for `obj`, or has turned PyTorch's sharing off."""
    if has_own_reducer(type(obj)):
        return True
    stands_in = adapter.NUMBER == TORCH and policy.replaces_torch_reducers
    return stands_in and not _imports.loaded("_patch.own_pickling").torch_would_share(type(obj))


def reduce(adapter: Adapter, obj: object, sending: Sending, plain: Callable[[Any], Any]) -> Any:
    """The pickle reduction of a framework's object. `plain` gives that of a plain tensor."""
    if is_left_to_the_program(adapter, obj, sending.policy):
        return NotImplemented
    reduced = adapter.take_apart(obj, sending)
    return plain(obj) if reduced is None else reduced
