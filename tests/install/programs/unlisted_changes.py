"""Compares the standard library before and after everything of tensorhop has been used."""

import multiprocessing as mp
import multiprocessing.managers
import multiprocessing.pool
import multiprocessing.queues
import multiprocessing.sharedctypes
import multiprocessing.synchronize
import sys

PACKAGES = ("multiprocessing", "concurrent", "threading", "pickle", "copyreg", "queue", "os")
modules = {name: it for name, it in sys.modules.items() if name.split(".")[0] in PACKAGES}


def functions():
    found = {}
    for name, module in modules.items():
        for key, value in vars(module).items():
            found[name, key] = value
            if isinstance(value, type) and value.__module__ == name:
                found |= {(name, f"{key}.{each}"): it for each, it in vars(value).items()}
    return {key: value for key, value in found.items() if callable(value)}


before = functions()
import tensorhop
from tensorhop._patch.registry import CONTEXTS, PATCHES

tensorhop.install()
with mp.get_context("fork").Pool(1) as pool:
    pool.apply(len, [tensorhop.freeze([1])])
changed = {key for key, value in functions().items() if before.get(key) is not value}
listed = {(patch.module, path) for patch in PATCHES for path in patch.changes}
# The names that are bound to the default context's methods follow those.
listed |= {("multiprocessing", path.partition(".")[2]) for path in CONTEXTS.changes}
listed |= {("multiprocessing.pool", "wait")}
assert len(changed) > 60 and changed <= listed, changed - listed
