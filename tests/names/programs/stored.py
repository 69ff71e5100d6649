"""Unrelated programs that use one store, one after the other."""

import numpy as np
import tensorhop
from support.heap_probes import idle


def load(name):
    store = tensorhop.Store.open(name, create=True)
    store["array"] = np.arange(100_000)
    print("ready")
    idle()


def add_frozen(name):
    store = tensorhop.Store.open(name, 0)
    store.get_or_create("records", lambda: tensorhop.freeze({"id": n} for n in range(100_000)))


def check(name):
    store = tensorhop.Store.open(name, create=True)
    assert store["array"][-1] == store["records"][-1]["id"] == 99_999
