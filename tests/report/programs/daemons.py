"""Exits while daemon threads keep waking inside the calls that the report times."""

import multiprocessing
import sys
import threading
import time
from concurrent import futures

from torch.utils.data import DataLoader


class Naps:
    def __getitem__(self, index):
        loading.set()
        # Between batches PyTorch itself can abort a thread at exit, with or without tensorhop.
        while True:
            time.sleep(0.01)


class SlowToEnd:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)


def load():
    for _ in DataLoader(Naps(), sampler=range(1 << 30), collate_fn=len):
        pass


def wait(task):
    while True:
        futures.wait([task, futures.Future()], 0.01)


loading, sys.slow = threading.Event(), SlowToEnd()
executor = futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
threading.Thread(target=wait, args=(executor.submit(int),), daemon=True).start()
threading.Thread(target=load, daemon=True).start()
loading.wait()
