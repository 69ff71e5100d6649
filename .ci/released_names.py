"""Check that a release's documented names, parameters and flags still exist. `released.py` runs it:

    python .ci/released_names.py RELEASED_PACKAGE RELEASED_API_MD

The release's package is read and not imported, since its native module is not built.
"""

import ast
import contextlib
import importlib
import inspect
import io
import pkgutil
import re
import sys
import types
from pathlib import Path

from tensorhop import _cli

Parameter = inspect.Parameter
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def in_reference(page):
    """Each entry of docs/api.md, as (dotted name, its `ast.arguments` or None)."""
    module = owner = "tensorhop"
    for line in page.read_text().splitlines():
        if heading := re.fullmatch(r"(#+) `([\w.]+)(\(.*\))?`", line):
            level, name, parameters = heading.groups()
            if level == "##":
                module = name if name.islower() and not parameters else "tensorhop"
            if name.startswith("tensorhop."):
                owner = name
            elif parameters or "." in name:
                owner = f"{module}.{name}"
            else:
                # A record that `stats` returns. Only its fields are public, not where it lives.
                owner = f"{pkgutil.resolve_name('tensorhop.stats').__module__}.{name}"
            # A default that stands for none at all is printed as `<none>`.
            parameters = parameters and re.sub(r"<(\w+)>", r"\1", parameters)
            yield owner, parameters and ast.parse(f"def f{parameters}: ...").body[0].args
        elif field := re.match(r"\| `(\w+)` \|", line):
            yield f"{owner}.{field[1]}", None


def _find(name):
    """By import where that works, since `multiprocessing.spawn` is a function and a module."""
    parts = name.split(".")
    for count in range(len(parts), 0, -1):
        with contextlib.suppress(ModuleNotFoundError):
            found = importlib.import_module(".".join(parts[:count]))
            break
    for part in parts[count:]:
        found = getattr(found, part)
    return found


def broken_calls(old, function):
    """How a call that was right for the `old` parameters could now fail, or mean something else."""
    new = inspect.signature(function).parameters
    new = {name: each for name, each in new.items() if name not in ("self", "cls")}
    kinds = {each.kind for each in new.values()}
    order = [name for name, each in new.items() if each.kind in POSITIONAL]
    positional = [
        each.arg for each in old.posonlyargs + old.args if each.arg not in ("self", "cls")
    ]
    defaults = dict(zip(reversed(positional), reversed(old.defaults), strict=False))
    defaults |= {each.arg: d for each, d in zip(old.kwonlyargs, old.kw_defaults, strict=True) if d}
    names = positional + [each.arg for each in old.kwonlyargs]
    for index, name in enumerate(names):
        if name not in new:
            yield f"has lost its parameter {name}"
        elif name in positional and order[index : index + 1] != [name]:
            yield f"no longer has {name} as parameter {index + 1}"
        elif new[name].kind is Parameter.POSITIONAL_ONLY and index >= len(old.posonlyargs):
            yield f"no longer takes {name} by keyword"
        elif name in defaults:
            # A default that is not a literal cannot be compared.
            with contextlib.suppress(ValueError):
                if new[name].default != ast.literal_eval(defaults[name]):
                    yield f"no longer has the default {name}={ast.unparse(defaults[name])}"
    for name, each in new.items():
        is_required = each.default is each.empty and each.kind not in VARIADIC
        if is_required and (name not in names or name in defaults):
            yield f"now requires {name}"
    for rest, kind in zip((old.vararg, old.kwarg), VARIADIC, strict=True):
        if rest and kind not in kinds:
            yield f"no longer takes further arguments as {rest.arg}"


def command_words(cli, *command):
    """The subcommands, flags and choices that `--help` shows, each as a command line."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    text, prefix = output.getvalue(), " ".join(["tensorhop", *command])
    words = {f"{prefix} {flag}" for flag in re.findall(r"(?m)(?:^  |, )(--?[a-z][\w-]*)", text)}
    for flag, choices in re.findall(r"(?m)^  (--[\w-]+) \{(.*?)\}", text):
        words |= {f"{prefix} {flag} {choice}" for choice in choices.split(",")}
    for choices in re.findall(r"(?m)^  \{(.*?)\}", text):
        for name in choices.split(","):
            words |= {f"{prefix} {name}", *(() if command else command_words(cli, name))}
    return words


def released_command(package):
    """The release's command, which uses nothing of its package for `--help` but a version."""
    stand_in = sys.modules["released"] = types.ModuleType("released")
    stand_in.__path__, stand_in.__version__ = [str(package)], "released"
    stand_in._install = None
    return importlib.import_module("released._cli")


def main(package, page):
    documented = list(in_reference(page))
    words = command_words(released_command(package))
    assert documented and words, "nothing was found to compare"
    faults = {f"`{word}` is gone" for word in words - command_words(_cli)}
    for name, parameters in documented:
        try:
            found = _find(name)
        except AttributeError:
            faults.add(f"{name} is gone")
            continue
        if parameters:
            faults |= {f"{name} {fault}" for fault in broken_calls(parameters, found)}
    names = {name for name, _ in documented}
    print(*sorted(faults), f"{len(names)} names, {len(words)} commands and flags", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
