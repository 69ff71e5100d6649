"""cloudpickle, taught what newer Pythons evaluate late: annotations, `type` aliases and imports."""

import contextlib
import sys
import types
import typing
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from . import same

_ALIAS = getattr(typing, "TypeAliasType", None)
_IMPORT = getattr(types, "LazyImportType", None)
_COPIED = ("__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__")
# By id: the globals of each alias that has arrived, until its value has too.
_unfilled: dict[int, dict[str, Any]] = {}


def _annotations(obj: Any) -> dict[str, Any]:
    """As text if they name something that does not exist, which is no error until they are read."""
    if sys.version_info >= (3, 14):
        import annotationlib

        for form in (annotationlib.Format.VALUE, annotationlib.Format.STRING):
            with contextlib.suppress(Exception):
                return annotationlib.get_annotations(obj, format=form)
    return {}


def _new_alias(name: str, parameters: list[str]) -> Any:
    """Only the statement makes one whose value comes later, as it must if that names the alias."""
    names: dict[str, Any] = {"__name__": "__main__"}
    brackets = f"[{', '.join(parameters)}]" if parameters else ""
    exec(f"type {name}{brackets} = __value__", names)  # noqa: S102
    _unfilled[id(names[name])] = names
    return names[name]


def _fill_alias(alias: Any, state: tuple[object]) -> None:
    (_unfilled.pop(id(alias))["__value__"],) = state


def _reduce_alias(alias: Any) -> tuple[Any, ...]:
    value: object = Any
    with contextlib.suppress(NameError):
        value = alias.__value__
    stars = {typing.TypeVarTuple: "*", typing.ParamSpec: "**"}
    parameters = [stars.get(type(it), "") + it.__name__ for it in alias.__type_params__]
    return _new_alias, (alias.__name__, parameters), (value,), None, None, _fill_alias


def reduce(obj: Any) -> Any:
    """For what is neither a function nor a class."""
    if type(obj) is _IMPORT:
        return same, (obj.resolve(),)
    if type(obj) is _ALIAS and obj.__module__ == "__main__":
        return _reduce_alias(obj)
    # It has all the globals of the place where it was written.
    if sys.version_info >= (3, 14) and type(obj) is typing.ForwardRef:
        return typing.ForwardRef, (obj.__forward_arg__,)
    return NotImplemented


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, type | types.FunctionType):
            return reduce(obj)
        if isinstance(obj, type) and obj.__module__ == "__main__":
            # The first look at them stores them in the class, which must not count as a change.
            with contextlib.suppress(Exception):
                _ = obj.__annotations__
        reduced = super().reducer_override(obj)
        has_state = reduced is not NotImplemented and len(reduced) > 2
        if has_state and isinstance(obj, type) and (annotations := _annotations(obj)):
            reduced[2][0].pop("__annotations_cache__", None)
            reduced[2][0]["__annotations__"] = annotations
        return reduced

    def _dynamic_function_reduce(self, function: Any) -> Any:
        if getattr(function, "__annotate__", None):
            parts = function.__name__, function.__defaults__, function.__closure__
            twin = types.FunctionType(function.__code__, function.__globals__, *parts)
            for name in _COPIED:
                setattr(twin, name, getattr(function, name))
            twin.__annotations__, function = _annotations(function), twin
        return super()._dynamic_function_reduce(function)
