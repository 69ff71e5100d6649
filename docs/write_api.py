"""Print the API reference, from the docstrings: python docs/write_api.py > docs/api.md"""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

import tensorhop
import tensorhop.distributed
import tensorhop.multiprocessing
from tensorhop import _stats
from tensorhop._channels.topic import Subscription


def text(obj: Any, name: str) -> str:
    if not (docstring := inspect.getdoc(obj)):
        raise SystemExit(f"{name} has no docstring: write one")
    return docstring


def call(obj: Any, name: str) -> str:
    """How it is called. Annotations are left out: each Python prints them its own way."""
    never_called = (Exception, tensorhop.FrozenList, tensorhop.FrozenDict)
    if not callable(obj) or (inspect.isclass(obj) and issubclass(obj, never_called)):
        return name
    parameters = inspect.signature(obj).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def entry(obj: Any, name: str, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{call(obj, name)}`"
    yield text(obj, name)


def members(cls: type) -> Iterator[str]:
    for name in dir(cls):
        is_standard = getattr(getattr(cls, name, None), "__module__", "") == "collections.abc"
        if not name.startswith("_") and not is_standard:
            yield from entry(getattr(cls, name), f"{cls.__name__}.{name}", 3)


def records() -> Iterator[str]:
    """The named tuples of `stats`. Only the source has the docstrings of their fields."""
    classes = ast.parse(inspect.getsource(_stats)).body
    for cls in reversed([node for node in classes if isinstance(node, ast.ClassDef)]):
        rows = []
        for node in cls.body[1:]:
            match node:
                case ast.AnnAssign(target=ast.Name(id=name), annotation=kind):
                    rows.append([name, ast.unparse(kind), ""])
                case ast.Expr(value=ast.Constant(value=str(docstring))):
                    rows[-1][2] = docstring
                case ast.FunctionDef(name=name, returns=ast.expr() as kind):
                    rows.append([name, ast.unparse(kind), ast.get_docstring(node) or ""])
        lines = [f"| `{name}` | `{kind}` | {meaning} |" for name, kind, meaning in rows]
        lines = [line.replace(" | None`", r" \| None`") for line in lines]
        yield from (f"### `{cls.name}`", ast.get_docstring(cls) or "")
        yield "\n".join(["| field | type | meaning |", "|---|---|---|", *lines])


def paragraphs() -> Iterator[str]:
    yield "<!-- Generated from the docstrings: python docs/write_api.py > docs/api.md -->"
    yield "# API reference"
    yield text(tensorhop, "tensorhop")
    public = {name: getattr(tensorhop, name) for name in tensorhop.__all__}
    classes = [obj for obj in public.values() if inspect.isclass(obj)]
    errors = [cls for cls in classes if issubclass(cls, Exception)]
    for cls in reversed([cls for cls in classes if cls not in errors]):
        yield from entry(cls, f"tensorhop.{cls.__name__}", 2)
        yield from members(cls)
        if cls is tensorhop.Topic:
            yield from ("## `Subscription`", text(Subscription, "Subscription"))
            yield from members(Subscription)
    for name, obj in public.items():
        if inspect.isroutine(obj):
            yield from entry(obj, f"tensorhop.{name}", 2)
        if obj is tensorhop.stats:
            yield from records()
    yield "## Errors"
    for cls in errors:
        yield from entry(cls, f"tensorhop.{cls.__name__}", 3)
        if cls is not tensorhop.ShutDown:
            yield f"Derives from {' and '.join(f'`{base.__name__}`' for base in cls.__bases__)}."
    for module in (tensorhop.cuda, tensorhop.distributed):
        yield from entry(module, module.__name__, 2)
        for name in module.__all__:
            yield from entry(getattr(module, name), name, 3)
    yield from entry(tensorhop.multiprocessing, "tensorhop.multiprocessing", 2)
    yield "It has the names of those modules; see [the drop-in](unedited.md#the-drop-in)."


if __name__ == "__main__":
    print(*paragraphs(), sep="\n\n")
