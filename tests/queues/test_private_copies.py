"""What arrived by copy is private memory: no other process sees a write to it."""

import os

import numpy as np
import pytest
import tensorhop
import torch
from support import DEADLINE, finish
from support.heap_probes import started
from tensorhop import _native

# In elements: copied out, inside the message's block, and in a block of its own in either arena.
# The last is too large for an overlay.
SIZES = [3, 2_000, 50_000, 3 << 19, 5 << 20]


def through_a_queue(sent):
    queue = tensorhop.Queue()
    queue.put(sent)
    return queue.get()


def through_a_latest(sent):
    latest = tensorhop.Latest()
    latest.publish(sent)
    return latest.get()[1]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("route", "ones"),
    [(through_a_queue, np.ones), (through_a_queue, torch.ones), (through_a_latest, torch.ones)],
)
def test_neither_side_of_a_fork_sees_the_other_s_writes(route, ones, size):
    # Through NumPy, since a forked child must not use PyTorch's threads.
    childs, parents = map(np.asarray, route([ones(size), ones(size)]))
    childs[-1] = parents[-1] = 2
    written = tensorhop.Queue()

    def child():
        childs[:] = 7
        written.get(timeout=DEADLINE)
        assert parents.sum() == size + 1 and (childs == 7).all()

    process = started(child)
    parents[:] = 9
    written.put(None)
    finish(process)
    assert childs.sum() == size + 1 and (parents == 9).all()


def test_a_loader_that_transforms_in_place_leaves_every_epoch_s_arrays_alone():
    kept = []
    for epoch in range(40):
        kept.append(through_a_queue(np.full(3_000, epoch)))
        finish(started(lambda: [array.fill(-1) for array in kept]))
    assert [set(array) for array in kept] == [{epoch} for epoch in range(40)]


def test_a_block_that_is_used_again_shows_its_new_values_and_not_the_old_writes():
    queue = tensorhop.Queue()
    neighbour = through_a_queue(np.zeros(1_000))
    for value in range(1, 6):
        queue.put(np.full(3_000, value))
        received = queue.get()
        assert (received == value).all()
        finish(started(int))
        received[:] = neighbour[:] = -1
        del received


@pytest.mark.parametrize("size", SIZES)
def test_a_reader_s_write_to_a_latest_value_reaches_no_other_reader(size):
    latest = tensorhop.Latest()
    latest.publish(torch.ones(size))
    finish(started(lambda: latest.get()[1].numpy().fill(5)))
    first, second = latest.get()[1], latest.get()[1]
    first.zero_()
    assert second.sum() == latest.get()[1].sum() == size


def test_views_of_one_copy_still_overlap_after_a_fork():
    base = np.arange(5_000)
    whole, tail = through_a_queue((base, base[10:]))
    finish(started(int))
    tail[0] = -1
    assert whole[10] == -1


@pytest.mark.real_kernel
def test_the_pages_that_writes_copied_go_with_their_tensor():
    def private_mib():
        with open(f"/proc/{os.getpid()}/status") as status:
            return next(int(line.split()[1]) for line in status if "RssAnon" in line) >> 10

    large, neighbour = through_a_queue([np.zeros(8 << 20), np.zeros(1 << 20)])
    finish(started(int))
    large[:] = 1
    with_copies = private_mib()
    del large
    assert private_mib() <= with_copies - 60 and not neighbour.any()


def test_two_who_open_one_ticket_before_it_is_spent_have_their_own_copies():
    ticket = _native.send(np.ones(50_000), None, _native.SendPolicy.DEFAULT)
    mine = _native.receive(ticket)
    mine[0] = 2
    theirs = _native.receive(ticket)
    theirs[-1] = 3
    _native.spend(ticket)
    assert (mine[-1], theirs[0]) == (1, 1)
