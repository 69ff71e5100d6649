"""The programs of test_distributed.py."""

import collections
import datetime
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorhop
import torch
import torch.distributed as dist
from support.ranks import run_ranks
from tensorhop.distributed import broadcast
from tensorhop.distributed._ranks import Ranks


def private_bytes():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) << 10


def objects():
    def tensors():
        grid = torch.arange(24.0).reshape(4, 6)
        return [
            torch.arange(3_000_000),
            grid.clone().t(),
            grid.clone()[::2, 1::3],
            torch.arange(3).expand(5, 3),
            torch.arange(9).unfold(0, 3, 1),
            torch.tensor(2.5, dtype=torch.bfloat16),
            torch.tensor([True, False]),
            torch.tensor([1 + 2j]).conj(),
            torch.ones(4).to(torch.float8_e4m3fn),
            torch.empty(0, 3),
            torch.eye(3).to_sparse(),
            *(torch.full((1000,), number) for number in range(300)),
        ]

    def arrays():
        return [
            np.arange(12.0).reshape(3, 4)[::-1],
            np.arange(40)[::-7],
            np.asfortranarray(np.arange(6).reshape(2, 3)),
            np.broadcast_to(np.arange(3), (4, 3)),
            np.array(7),
            np.empty((2, 0)),
            np.array(["a", "bc"]),
            np.array([(1, 2.0)], dtype="i1,>f8"),
        ]

    def values(rank):
        got = broadcast((tensors(), arrays()) if rank == 1 else threading.Lock(), src=1)
        torch.testing.assert_close(got[0], tensors(), rtol=0, atol=0)
        for array, expected in zip(got[1], arrays(), strict=True):
            np.testing.assert_array_equal(array, expected, strict=True)
        assert not any(map(tensorhop.is_shared, (got[0][0], got[1][0])))
        assert [tensor.stride() for tensor in got[0][1:4]] == [(1, 6), (2, 1), (0, 1)]
        assert got[0][-1].untyped_storage().nbytes() == 8000
        for plain in (None, "text", {"key": [b"x" * 100_000]}, collections.Counter("aab")):
            assert broadcast(plain if rank == 0 else 5) == plain
        assert broadcast(np.array([rank, None])).tolist() == [0, None]

    def aliases(rank):
        base = torch.arange(10)
        views = [base, base[3:], base.view(torch.uint8)[9:], base.numpy()]
        whole, tail, raw, array = broadcast(views)
        assert tail.data_ptr() == whole.data_ptr() + 24 and raw.data_ptr() == whole.data_ptr() + 9
        assert array.ctypes.data == whole.data_ptr() and tail.tolist() == list(range(3, 10))

    def models(rank):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        model[1].weight = model[0].weight
        got = broadcast(model if rank == 0 else None)
        assert got[1].weight is got[0].weight
        for each in (model, got):
            each(torch.ones(3)).sum().backward()
        assert torch.equal(got[0].weight.grad, model[0].weight.grad)

    def one_copy_of_a_snapshot(rank):
        size = 64 << 20
        original = tensorhop.share([torch.zeros(3), np.zeros(size, np.uint8), torch.zeros(1 << 18)])
        before = private_bytes()
        got = broadcast(original)
        assert not got[1].any() and private_bytes() - before < size // 4
        for turn in range(3):
            for tensor in got if turn == rank else ():
                tensor[:3] += rank + 1
            dist.barrier()
        assert [tensor[:3].tolist() for tensor in got] == [[rank + 1] * 3] * 3
        assert not any(tensor.any() for tensor in original)

    def subgroups(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            with pytest.raises(ValueError, match="not in the group"):
                broadcast(None, 2, group)
        else:
            assert broadcast(torch.tensor(rank), 2, group) == 2

    def nothing_is_left(rank):
        def descriptors():
            for _ in range(10):
                broadcast(torch.ones(1 << 20))
            return len(os.listdir("/proc/self/fd"))

        assert descriptors() + 5 > descriptors()
        tensorhop.stats()
        dist.barrier()
        assert tensorhop.stats().used_bytes < 1 << 20

    def body(rank):
        for check in (nothing_is_left, values, aliases, models, one_copy_of_a_snapshot, subgroups):
            check(rank)

    with pytest.raises(tensorhop.TensorhopError, match="init_process_group"):
        broadcast(1)
    run_ranks(body, 3)


def failures():
    def errors(rank):
        own = pytest.raises(TypeError, match="cannot pickle")
        told = pytest.raises(tensorhop.TensorhopError, match="on rank 1 with TypeError")
        with own if rank == 1 else told:
            broadcast(threading.Lock(), src=1)
        with pytest.raises(tensorhop.TensorhopError, match="OutOfMemory" if rank else "budget"):
            broadcast(torch.empty(32 << 20))
        with pytest.raises(ValueError, match="src is 3"):
            broadcast(1, src=3)
        with pytest.raises(ValueError, match="disagree"):
            broadcast(1, src=min(rank, 1))
        assert broadcast(torch.tensor(rank), 2) == 2

    os.environ["TENSORHOP_BUDGET"] = "64MiB"
    run_ranks(errors, 3)

    def die_at(victim, method):
        def body(rank):
            kept = broadcast(torch.arange(5))
            dist.barrier()
            if rank == victim:
                setattr(tensorhop.Queue, method, lambda *_, **__: signal.raise_signal(9))
            with pytest.raises(RuntimeError):
                broadcast(torch.ones(1000))
            assert kept.tolist() == [0, 1, 2, 3, 4]

        run_ranks(body, 3, exit_codes=[-9 if rank == victim else 0 for rank in range(3)])

    die_at(0, "put")
    die_at(2, "get")

    def absent(rank):
        dist.barrier()  # The timeout also limits how long the ranks may take to form the group.
        group = dist.new_group(timeout=datetime.timedelta(seconds=5))
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"(?i)timed out"):
                broadcast(torch.ones(3), group=group)
        dist.barrier()

    run_ranks(absent, 2)


def chain_of_hosts():
    def become_a_host(rank):
        # First, while the interpreter's files can still be read.
        broadcast(torch.ones(1), 0, dist.new_group())
        os.seteuid([60001, 60002, 60003, 60002][rank])

    def values(rank):
        become_a_host(rank)
        for src in (0, 3):
            got = broadcast(torch.arange(3 << 20) + rank, src)
            assert torch.equal(got, torch.arange(3 << 20) + src)
            dist.barrier()
            got[rank] = -1
            dist.barrier()
            written = [index for index in range(4) if got[index] == -1]
            assert written == [rank]
        assert Ranks(dist.group.WORLD).hosts() == [0, 1, 2, 1]
        os.seteuid(0)

    def death(rank):
        # Gloo ends a send that was under way to a dead peer only at the timeout.
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=8))
        become_a_host(rank)
        broadcast(None, 0, group)
        if rank == 1:
            dist.isend = lambda *_, **__: signal.raise_signal(9)
        with pytest.raises(RuntimeError):
            broadcast(torch.arange(3 << 20), 0, group)
        os.seteuid(0)

    run_ranks(values, 4)
    run_ranks(death, 4, exit_codes=[0, -9, 0, 0])
