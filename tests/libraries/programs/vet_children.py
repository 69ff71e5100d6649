"""Starts two real children and two warm ones, and writes down all that their modules hold."""

# ruff: noqa: F401
import gc
import hashlib
import json
import multiprocessing
import os
import random
import re
import sys
import types

# torchvision looks for a package called `pytorch`, which a folder of tests would pass for.
sys.path[:] = [folder for folder in sys.path if not folder.endswith("/tests")]

import numpy.random
import psutil
import yaml
import PIL.Image
import tqdm.auto
import scipy.stats
import pyarrow.parquet
import pandas
import sklearn.ensemble
import torch
import torchvision
import datasets
import transformers
from transformers import AutoTokenizer, Trainer
import accelerate
import lightning
import pytorch_lightning
import gymnasium
import stable_baselines3
import dask.array

ADDRESS = re.compile(r"0x[0-9a-f]+|\b\d{14,15}\b")
DEPTH = 3


def digest(value):
    return hashlib.md5(ADDRESS.sub("", repr(value)).encode(errors="replace")).hexdigest()[:8]


def walk(path, value, depth, found, seen):
    cls = type(value)
    if cls in (int, float, str, bytes, bool, type(None)):
        found[path] = digest(value)
    elif cls in (list, tuple) and all(type(item) is str for item in value):
        # Some come from a set of classes, whose order depends on addresses.
        found[path] = digest(sorted(value))
    elif issubclass(cls, random.Random) and cls is not random.SystemRandom:
        found[path] = digest(value.getstate())
    elif cls is numpy.random.RandomState:
        found[path] = digest(value.get_state()[1].tolist())
    elif cls is numpy.random.Generator:
        found[path] = digest(value.bit_generator.state)
    elif cls is torch.Generator:
        found[path] = digest(value.initial_seed())
    elif depth and id(value) not in seen and not issubclass(cls, types.ModuleType):
        seen.add(id(value))
        if cls in (list, tuple):
            parts = enumerate(value[:50])
        else:
            try:
                names = value if cls is dict else object.__getattribute__(value, "__dict__")
            except (AttributeError, TypeError):
                return
            parts = [it for it in list(names.items()) if type(it[0]) is str and it[0] != "__doc__"]
        for name, part in parts:
            walk(f"{path}.{name}", part, depth - 1, found, seen)


def work():
    """Each library does something that uses its threads or its native code."""
    table = pyarrow.table({"a": numpy.arange(100_000)})
    forest = sklearn.ensemble.HistGradientBoostingRegressor(max_iter=3, random_state=0)
    rows = numpy.arange(200.0).reshape(100, 2)
    env = gymnasium.make("CartPole-v1")
    return [
        table.to_pandas().a.sum().item(),
        forest.fit(rows, rows[:, 0]).predict(rows[:1]).tolist(),
        scipy.stats.norm.cdf(1).item(),
        (torch.ones(300, 300) @ torch.ones(300, 300)).sum().item(),
        torch.get_num_threads(),
        torchvision.transforms.ToTensor()(PIL.Image.new("L", (2, 2), 255)).sum().item(),
        datasets.Dataset.from_dict({"a": [1, 2]})[1],
        env.reset(seed=0)[0].tolist(),
        dask.array.ones(8, chunks=2).sum().compute().item(),
    ]


def report(pipe):
    found, seen = {}, set()
    for name, module in sorted(sys.modules.items()):
        if isinstance(module, types.ModuleType) and not name.startswith("tensorhop"):
            for key, value in sorted(vars(module).items()):
                if not key.startswith("__"):
                    walk(f"{name}:{key}", value, DEPTH, found, seen)
    modules = sorted(sys.modules)
    pipe.send({"is_warm": gc.get_freeze_count() > 1000, "modules": modules, "values": found})
    pipe.send(work())


if __name__ == "__main__":
    from tensorhop._start import starter

    # Three processes import all this at once, on what may be a small machine.
    starter._LEAST_WAIT_SECONDS = starter._LONGEST_WAIT_SECONDS = 600
    context, children = multiprocessing.get_context("spawn"), []
    for number in range(4):
        # The first child with each umask is really spawned.
        os.umask(0o022 if number else 0o027)
        here, there = context.Pipe()
        children.append((context.Process(target=report, args=(there,)), here))
        children[-1][0].start()
        there.close()
    reports = [here.recv() | {"work": here.recv()} for _, here in children]
    for child, _ in children:
        child.join()
        assert child.exitcode == 0
    verdict = starter.describe()
    with open(f"{sys.argv[1]}/children.json", "w") as file:
        json.dump({"verdict": verdict, "reports": reports}, file)
