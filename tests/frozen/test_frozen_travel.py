"""A frozen container goes to other processes by reference, on every transport."""

import types

import numpy as np
import pytest
import tensorhop
from support import routes
from support.heap_probes import MIB, used

pytest_plugins = ["support.rust_examples"]


def look(holder):
    frozen = holder["frozen"] if isinstance(holder, dict) else holder.frozen
    return type(frozen).__name__, int(frozen["image"].sum()), used(), frozen


def by_latest(function, obj):
    with tensorhop.Latest() as latest:
        latest.publish(obj)
        return routes.by_core_queue(lambda _: function(latest.get()[1]), None)


def by_store(function, obj):
    with tensorhop.Store() as store:
        store[0] = obj
        return routes.by_core_queue(lambda _: function(store[0]), None)


ROUTES = [routes.by_core_queue, *routes.ROUTES, routes.by_arguments, by_latest, by_store]


@pytest.mark.parametrize("holder", [dict, types.SimpleNamespace])
@pytest.mark.parametrize("route", ROUTES)
def test_it_goes_there_and_back_with_no_copy(route, holder):
    frozen = tensorhop.freeze({"name": "a", "image": np.ones(8 * MIB, np.uint8)})
    before = used()
    name, total, there, returned = route(look, holder(frozen=frozen))
    assert (name, total) == ("FrozenDict", 8 * MIB) and max(there, used()) < before + MIB
    del frozen
    assert returned["name"] == "a" and returned["image"].all()


def test_share_leaves_it_as_it_is():
    frozen = tensorhop.freeze([np.ones(3)])
    assert tensorhop.share([frozen, np.ones(3)])[0] is frozen


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loader_of_pytorchs_own_reads_one_copy(programs, method):
    programs.run("frozen_loader.py", method)


def test_broadcast_makes_one_copy_on_each_host(programs):
    programs.run("frozen_broadcast.py")


def test_rust_reads_and_makes_one(echo):
    answer = echo.ask(tensorhop.freeze({"number": n, "row": np.float32([n])} for n in range(20)))
    assert type(answer) is tensorhop.FrozenList
    assert [(item["number"], *item["row"]) for item in answer] == [(n, n) for n in range(1, 21)]
