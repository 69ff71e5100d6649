"""What the program has done to `ForkingPickler` or `copyreg`, before or after tensorhop came.

`_native.pickles_as_usual` looks at the entries that are listed here. Where one has changed, the
program's pickler or reducer gets the object, as it would without tensorhop.
"""

import copyreg
import gc
import pickle
import sys
from multiprocessing import reduction
from types import ModuleType
from typing import Any

from .. import _native

_Pickler: Any = reduction.ForkingPickler
# The class's real dictionary, of which `vars` gives only a proxy.
(_ATTRIBUTES,) = gc.get_referents(vars(_Pickler))
_TORCHS = "torch.multiprocessing.reductions"
# The usual value of an entry that had been changed already.
_GONE = object()

# False if the program has changed a standard module's pickler, or given it another.
is_usual_in = _native.pickles_as_usual

Entry = tuple[dict[Any, Any], object, object]


def _method(name: str) -> Entry:
    found = _ATTRIBUTES.get(name)
    is_standard = getattr(found, "__module__", None) == reduction.__name__
    return _ATTRIBUTES, name, found if is_standard else _GONE


def usual_entries(subject: Any) -> list[Entry]:
    """For plain containers (`None`), any pickle (`object`), a module's, or a type of tensor."""
    if subject is None:
        # Nothing else is asked about a number, a text or a container.
        entries = [
            _method("dumps"),
            (_ATTRIBUTES, "loads", pickle.loads),
            (_ATTRIBUTES, "persistent_id", None),
        ]
        queues = sys.modules.get("multiprocessing.queues")
        return [*entries, (vars(queues), "_ForkingPickler", _Pickler)] if queues else entries
    override: Entry = _ATTRIBUTES, "reducer_override", None
    reducers = _Pickler._extra_reducers
    if isinstance(subject, ModuleType):
        name = "ForkingPickler" if subject is reduction else "_ForkingPickler"
        return [*usual_entries(object), (vars(subject), name, _Pickler)]
    if subject is object:
        return [
            *usual_entries(None)[:3],
            override,
            _method("__init__"),
            (_ATTRIBUTES, "_extra_reducers", reducers),
            (_ATTRIBUTES, "_copyreg_dispatch_table", copyreg.dispatch_table),
        ]
    torch: Any = sys.modules.get("torch")
    if subject is not getattr(torch, "Tensor", None):
        return [override, (reducers, subject, None), (copyreg.dispatch_table, subject, None)]
    # A tensor is shared only if every reducer on the way to its storage is PyTorch's.
    names = {
        torch.Tensor: "reduce_tensor",
        torch.TypedStorage: "reduce_typed_storage",
        torch.UntypedStorage: "reduce_storage",
    }
    torchs = sys.modules.get(_TORCHS)
    return [override, *((reducers, cls, getattr(torchs, it, None)) for cls, it in names.items())]


def torch_would_share(cls: type) -> bool:
    """False if the program has removed or replaced one of PyTorch's reducers for this class."""
    torch: Any = sys.modules["torch"]
    if cls is torch.nn.Parameter and cls not in _Pickler._extra_reducers:
        return False
    return _native.pickles_as_usual(torch.Tensor) or all(
        table.get(key) is usual for table, key, usual in usual_entries(torch.Tensor)[1:]
    )
