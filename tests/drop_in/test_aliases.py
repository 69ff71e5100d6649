"""What merely lies in a shared tensor's memory travels as it does without tensorhop."""

import importlib.util
import multiprocessing
import pickle

import numpy as np
import pytest
import tensorhop
import torch
from support.routes import ROUTES, by_arguments, by_core_queue, by_pipe, by_queue


def by_standard_pool(function, obj):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, (obj,))


def look_and_fill(arrays):
    seen = [array.tolist() for array in arrays]
    for array in arrays:
        array[...] = 7
    return seen


def sent(tensor):
    by_queue(len, tensor)
    return tensor


SHARED_TENSORS = {
    "sent": lambda: sent(torch.arange(6)),
    "share_memory_": lambda: torch.arange(6).share_memory_(),
    "share": lambda: tensorhop.share(torch.arange(6)),
    "empty": lambda: tensorhop.empty(6, torch.int64).copy_(torch.arange(6)),
    "received": lambda: by_queue(torch.arange, 6),
}


@pytest.mark.parametrize("route", [*ROUTES, by_standard_pool])
@pytest.mark.parametrize("origin", SHARED_TENSORS)
def test_arrays_on_a_shared_tensor_go_by_value(route, origin):
    tensor = SHARED_TENSORS[origin]()
    array = tensor.numpy()
    arrays = [
        array,
        array[::-2],
        array.view(">i8"),
        array.view(np.recarray),
        np.from_dlpack(tensor),
    ]
    assert route(look_and_fill, arrays) == [array.tolist() for array in arrays]
    assert tensor.tolist() == list(range(6))


def test_so_does_an_argument_of_a_spawned_process():
    tensor = torch.arange(6).share_memory_()
    by_arguments(look_and_fill, [tensor.numpy()])
    assert tensor.tolist() == list(range(6))


@pytest.mark.parametrize("route", [*ROUTES, by_standard_pool])
def test_a_tensor_on_such_an_array_is_moved_away_when_it_is_sent(route):
    cache = torch.arange(6).share_memory_()
    row, whole = torch.from_numpy(cache.numpy()[2:4]), torch.from_dlpack(cache)
    assert not row.is_shared() and not whole.is_shared()
    assert route(look_and_fill, [row, whole]) == [[2, 3], list(range(6))]
    assert (row.tolist(), whole.tolist(), cache.tolist()) == ([7] * 2, [7] * 6, list(range(6)))
    assert row.is_shared() and whole.is_shared()


@pytest.mark.parametrize("route", [by_queue, by_pipe])
def test_two_tensors_on_one_array_part_when_sent_and_stay_together_in_share(route):
    def add_one(tensors):
        for tensor in tensors:
            tensor += 1

    for prepare, overlap in ((list, 1), (tensorhop.share, 2)):
        array = np.zeros(3)
        tensors = prepare([torch.from_numpy(array[:2]), torch.from_numpy(array[1:])])
        for _ in range(2):
            route(add_one, route(list, tensors))
        assert [tensor.tolist() for tensor in tensors] == [[2, 2 * overlap], [2 * overlap, 2]]


def test_share_memory_moves_such_a_tensor_too():
    cache = torch.zeros(4).share_memory_()
    torch.from_numpy(cache.numpy()).share_memory_().fill_(1)
    assert cache.tolist() == [0] * 4


@pytest.mark.parametrize("route", [by_queue, by_pipe])
def test_what_the_program_asked_to_share_goes_by_reference(route):
    made, first, second = tensorhop.share(np.zeros(4)), *(sent(torch.zeros(2)) for _ in range(2))
    alias = tensorhop.share(torch.from_numpy(second.numpy()))
    route(
        look_and_fill, [made[:2], torch.from_numpy(made[3:]), tensorhop.share(first.numpy()), alias]
    )
    assert (made.tolist(), first.tolist(), second.tolist()) == ([7, 7, 0, 7], [7, 7], [7, 7])


def test_the_core_queue_keeps_its_one_rule():
    tensor = tensorhop.share(torch.zeros(2))
    by_core_queue(look_and_fill, [tensor.numpy()[:1], torch.from_numpy(tensor.numpy()[1:])])
    assert tensor.tolist() == [7, 7]


def send_a_jax_array_on_a_shared_tensor():
    import jax.dlpack
    import tensorhop.multiprocessing as mp

    tensor, queue, (here, there) = torch.ones(64).share_memory_(), mp.Queue(), mp.Pipe()
    array = jax.dlpack.from_dlpack(tensor)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr()
    queue.put(array), here.send(array)
    tensor += 1
    assert queue.get().tolist() == there.recv().tolist() == [1] * 64


def test_other_frameworks_arrays_go_by_value_too(programs):
    if importlib.util.find_spec("jax") is None:
        pytest.skip("JAX is not installed")
    programs.call(send_a_jax_array_on_a_shared_tensor, env={"JAX_PLATFORMS": "cpu"})


def test_what_a_broadcast_gives_can_be_shared_and_grow_without_reaching_other_ranks():
    from tensorhop import _native
    from tensorhop.distributed import _packing

    sent = [torch.zeros(4), torch.zeros(4), np.zeros(4)]
    _, buffers = _packing.pack(sent, lambda buffer: tensorhop.empty(buffer.size, torch.uint8))
    given, other_ranks = (_packing.unpack(_native.private_views(buffers, True)) for _ in range(2))
    by_queue(look_and_fill, given)
    assert [one.tolist() for one in given] == [[7] * 4, [7] * 4, [0] * 4]
    for tensor in given[:2]:
        tensor.resize_(4096).fill_(1)
    assert [one.tolist() for one in other_ranks] == [[0] * 4] * 3


@pytest.mark.parametrize("route", [by_queue, by_pipe])
def test_a_slice_without_elements_shares_its_storage(route):
    base = torch.zeros(4)
    (returned,) = route(list, [base[2:2]])
    assert base.is_shared() and returned.untyped_storage() is base.untyped_storage()
    assert (returned.shape, returned.storage_offset()) == ((0,), 2)


def layouts(arrays):
    return [(array.shape, array.strides) for array in arrays]


@pytest.mark.parametrize("route", [by_queue, by_pipe])
def test_arrays_arrive_in_the_order_that_pickle_gives(route):
    grid = np.zeros((3, 4), "f4")
    arrays = [grid, grid.T, grid[:, ::2].T, grid.T[::2], grid[:1].T, grid[:0], grid[:, :0].T]
    assert route(layouts, arrays) == layouts(pickle.loads(pickle.dumps(arrays, 4)))
