"""`tensorhop doctor`: tries what tensorhop needs, each thing in a process of its own."""

import importlib
import importlib.util
import json
import platform
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from rich.table import Column, Table
from rich.text import Text

from .. import __version__
from .._patch.registry import PATCHES, Patch
from . import cuda_probes, display, probes, support
from .isolation import Failure, describe, isolated

_SECONDS = 90
_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "failed": "bold red"}


class Check(NamedTuple):
    name: str
    probe: Callable[[], probes.Outcome]
    needs: tuple[str, ...]
    """The checks without which this one could only repeat their failure."""
    remedy: str


class Finding(NamedTuple):
    name: str
    status: str
    detail: str
    remedy: str | None


def _framework(name: str, arrays: str, wanted: str) -> Check:
    remedy = f"Install {wanted}, and see that `import {name}` works by itself."
    return Check(name, partial(probes.framework, name, arrays), ("queues",), remedy)


_CHECKS = (
    Check(
        "system",
        support.system,
        (),
        "It may well work, and the checks below try it. docs/support.md lists what was tested.",
    ),
    Check(
        "memfd",
        probes.memfd,
        (),
        "Run on Linux with /proc mounted, and without a limit on file size (ulimit -f). A sandbox "
        "must allow memfd_create, fallocate and OFD locks, which gVisor has since 2024 at least.",
    ),
    Check(
        "giving back",
        probes.giving_back,
        ("memfd",),
        "Set TENSORHOP_BUDGET to what the program can spare for as long as it runs.",
    ),
    Check(
        "limits",
        probes.limits,
        ("memfd",),
        "Allow 1024 open files or more (ulimit -n), lift ulimit -v and ulimit -f, and give "
        "TENSORHOP_BUDGET, if it is set, a size such as 8GiB.",
    ),
    Check(
        "budget",
        probes.budget,
        ("limits",),
        "Give the container more memory, or set TENSORHOP_BUDGET to what it can spare: past a "
        "cgroup's limit, the kernel kills a process.",
    ),
    Check(
        "queues",
        probes.queues,
        ("budget",),
        "Allow this user to start processes (ulimit -u), and a sandbox to use futexes and to pass "
        "descriptors over Unix sockets.",
    ),
    Check(
        "names",
        probes.names,
        ("queues",),
        "Allow abstract Unix sockets, or use the path of a socket file as a queue's name.",
    ),
    Check(
        "recovery",
        probes.recovery,
        ("queues",),
        "Use a kernel or sandbox that releases a process's OFD locks when it dies.",
    ),
    Check(
        "cuda driver",
        cuda_probes.driver,
        (),
        "See that nvidia-smi works and that the GPU is not taken in exclusive mode; reboot after a "
        "driver upgrade. A container needs the compute capability. Use driver 555 or later if you "
        "can.",
    ),
    Check(
        "cuda pool",
        cuda_probes.pool,
        ("cuda driver", "queues"),
        "Free some GPU memory, set the compute mode to DEFAULT, and use a driver that exports "
        "memory as file descriptors. Until then, send tensor.cpu().",
    ),
    Check(
        "cuda loan",
        cuda_probes.loan,
        ("cuda driver", "queues"),
        "Use tensorhop.empty, or send copies with tensorhop.Queue: neither needs a loan. Between "
        "containers, loans need shared IPC and PID namespaces.",
    ),
    Check(
        "cuda pairs",
        cuda_probes.pairs,
        ("cuda pool",),
        "Free some memory on each GPU. If a pair's values differ, peer access is broken on this "
        "machine: turn off the IOMMU or PCIe ACS, or give each process one GPU with "
        "CUDA_VISIBLE_DEVICES.",
    ),
    Check(
        "cuda pinning",
        cuda_probes.pinning,
        ("cuda driver", "queues"),
        "Raise the limit on locked memory (ulimit -l), or leave pin_memory off.",
    ),
    Check(
        "fork safety",
        cuda_probes.fork_safety,
        (),
        "Look for a sitecustomize, .pth file or LD_PRELOAD that initialises CUDA, or start "
        "processes with tensorhop.get_context('auto') or 'spawn'.",
    ),
    Check(
        "warm starts",
        probes.warm_starts,
        ("queues",),
        "Children are really spawned, which is only slower. docs/unedited.md lists the causes.",
    ),
    Check(
        "TENSORHOP=1",
        probes.variable,
        (),
        "Install tensorhop without --target, or use `tensorhop run`, which works all the same "
        "unless a launcher replaces PYTHONPATH.",
    ),
    _framework("numpy", "numpy", "a current NumPy"),
    _framework("torch", "torch", "a release of PyTorch from 2.6 to 2.16, or a newer tensorhop"),
    _framework("cupy", "cupy", "the CuPy that suits this driver"),
    _framework("jax", "jax.numpy", "a current JAX"),
)


def _examine(announce: Callable[[str], None]) -> Iterator[Finding]:
    working = set()
    for check in _CHECKS:
        announce(f"trying {check.name}")
        if missing := [name for name in check.needs if name not in working]:
            status, detail = "skipped", f"needs {missing[0]}"
        else:
            try:
                status, detail = isolated(_SECONDS, check.probe)
            except (Failure, OSError) as failure:
                status, detail = "failed", str(failure)
        if status in ("ok", "warning"):
            working.add(check.name)
        remedy = check.remedy if status in ("warning", "failed") else None
        yield Finding(check.name, status, detail, remedy)


def _try_patch(patch: Patch) -> tuple[str, str]:
    if not importlib.util.find_spec(package := patch.module.partition(".")[0]):
        return "skipped", f"{package} is not installed"
    try:
        importlib.import_module(patch.module)
    except Exception as error:  # noqa: BLE001 - the other patches may still fit
        return "warning", f"{patch.module} cannot be imported: {describe(error)}"
    return ("ok", "") if patch.fits() else ("warning", f"it stands aside: {patch.mismatch()}")


def _try_patches() -> list[tuple[str, str]]:
    return list(map(_try_patch, PATCHES))


def _examine_patches() -> list[dict[str, Any]]:
    try:
        outcomes = isolated(_SECONDS, _try_patches)
    except (Failure, OSError) as failure:
        outcomes = [("skipped", str(failure))] * len(PATCHES)
    return [
        {"name": patch.name, "status": status, "detail": detail, "module": patch.module}
        | {"changes": patch.changes, "why": patch.why}
        for patch, (status, detail) in zip(PATCHES, outcomes, strict=True)
    ]


def _table() -> Table:
    columns = Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold")
    return display.table(*columns, show_header=False)


def _draw_patches(patches: list[dict[str, Any]]) -> Table:
    table = _table()
    for patch in patches:
        names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in patch["changes"]))
        what = f"{patch['module']} ({names})" if names else patch["module"]
        text = "\n".join(filter(None, (f"{what}: {patch['why']}", patch["detail"])))
        table.add_row(patch["name"], Text(patch["status"], _STYLES[patch["status"]]), text)
    return table


def run(as_json: bool) -> int:
    with display.console(stderr=True).status("") as spinner:
        findings = list(_examine(spinner.update))
        spinner.update("trying the patches")
        patches = _examine_patches()
    failed = [finding.name for finding in findings if finding.status == "failed"]
    about = {
        "tensorhop": __version__,
        "python": platform.python_version(),
        "linux": platform.release(),
    }
    if as_json:
        checks = [finding._asdict() for finding in findings]
        report = {**about, "ok": not failed, "checks": checks, "patches": patches}
        print(json.dumps(report, indent=2))
        return int(bool(failed))
    table = _table()
    for name, status, detail, remedy in findings:
        table.add_row(name, Text(status, _STYLES[status]), display.plain(detail))
        if remedy:
            table.add_row("", "remedy", remedy)
    heading = display.plain(", ".join(" ".join(pair) for pair in about.items()), "bold")
    verdict = f"Failed: {', '.join(failed)}." if failed else "No check failed."
    changes = Text("\nChanges to other modules, each made when its feature is first used", "bold")
    display.console().print(heading, table, changes, _draw_patches(patches), verdict, sep="\n")
    return int(bool(failed))
