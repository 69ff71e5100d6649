"""Dropped CUDA memory goes back by itself, and never at the cost of a graph capture."""

import pickle
import queue as standard
import signal
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import tensorhop
import tensorhop.multiprocessing as mp
import torch
from support import DEADLINE, finish, kill, wait_until

pytestmark = pytest.mark.gpu

SIZE = 256 << 20
spawning = mp.get_context("spawn")


def produce(queue, count):
    for number in range(count):
        values = torch.full((1 << 20,), float(number))
        queue.put((values, values.cuda(), tensorhop.share(values.cuda())))
    signal.pause()


def busy_elsewhere(queue):
    """Receive and drop on another thread, for several of the janitor's rounds."""
    seen = []

    def receive():
        try:
            while True:
                seen.append(queue.get(timeout=1.5)[0][0].item())
        except standard.Empty:
            tensorhop.stats()

    thread = threading.Thread(target=receive)
    thread.start()
    thread.join(DEADLINE)
    return seen


def capture_while_another_thread_receives(mode):
    queue = tensorhop.Queue(pin_memory=True)
    heap_id, me = tensorhop.stats().heaps[0].id, mp.current_process().pid
    producer = spawning.Process(target=produce, args=(queue, 12), daemon=True)
    producer.start()
    dropped = queue.get(timeout=DEADLINE)
    wait_until(lambda: queue.qsize() == 11)
    if mode == "cupy":
        import cupy

        values, stream = cupy.zeros(4), cupy.cuda.Stream(non_blocking=True)
        values += 0
        cupy.cuda.Device().synchronize()
        with stream:
            stream.begin_capture()
            values += 1
            del dropped
            seen = busy_elsewhere(queue)
            values += 1
            graph = stream.end_capture()
            graph.launch(stream)
        stream.synchronize()
    else:
        values, graph = torch.zeros(4, device="cuda").add_(0), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode=mode):
            values += 1
            del dropped
            seen = busy_elsewhere(queue)
            values += 1
        graph.replay()
    assert values.tolist() == [2] * 4 and seen == list(range(1, 12))

    def device_bytes():
        """Unlike `stats`, this only reads, and so releases nothing."""
        heap = next(heap for heap in tensorhop._native.census(True) if heap["id"] == heap_id)
        return sum(each["device_bytes"] for each in heap["processes"] if each["pid"] == me)

    wait_until(lambda: device_bytes() == 0, "the release after the capture", 20)
    kill(producer)


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed", "cupy"])
def test_a_capture_survives_another_threads_calls(programs, mode):
    programs.call(capture_while_another_thread_receives, mode)


def load_and_idle(payload, done):
    assert pickle.loads(payload)["weights"][-1].item() == 9
    done.set()
    signal.pause()


def lend_to_ranks_that_idle():
    weights = {"weights": torch.full((SIZE,), 9, dtype=torch.uint8, device="cuda")}
    payload, events = bytes(ForkingPickler.dumps(weights)), [spawning.Event() for _ in range(3)]
    ranks = [spawning.Process(target=load_and_idle, args=(payload, done)) for done in events]
    for rank in ranks:
        rank.start()
    assert all(done.wait(DEADLINE) for done in events)
    del weights
    wait_until(lambda: torch.cuda.memory_allocated() < SIZE, "the end of the loan", 20)
    with pytest.raises(tensorhop.TensorhopError, match="stale"):
        pickle.loads(payload)
    for rank in ranks:
        kill(rank)


def test_many_ranks_load_one_pickle_and_give_it_back_while_they_idle(programs):
    programs.call(lend_to_ranks_that_idle)


def add_one_without_cuda(queue):
    queue.get().add_(1)
    assert not tensorhop._native.cuda_is_initialised()


def share_pinned_tensors():
    queue, tensors = spawning.Queue(), [torch.zeros(1 << 16).pin_memory() for _ in range(3)]
    tensors[0].share_memory_(), tensorhop.share(tensors[1]), queue.put(tensors[2][1:])
    receiver = spawning.Process(target=add_one_without_cuda, args=(queue,))
    receiver.start()
    finish(receiver)
    assert all(tensor.is_pinned() and tensor.is_shared() for tensor in tensors)
    assert tensors[2].cuda(non_blocking=True)[:2].tolist() == [0, 1]
    assert not torch.zeros(9)[1:].share_memory_().is_pinned()


def test_a_pinned_tensor_stays_pinned_and_its_receiver_needs_no_cuda(programs):
    programs.call(share_pinned_tensors)


def send_a_cupy_view_of_a_lent_tensor():
    import cupy

    tensor, queue = tensorhop.share(torch.ones(4, device="cuda")), mp.Queue()
    made = tensorhop.empty(4, cupy.float32, "cuda")
    made[:] = 1
    queue.put([cupy.asarray(tensor), made[1:]])
    tensor += 1
    made += 1
    torch.cuda.synchronize()
    assert [array.tolist() for array in queue.get()] == [[1] * 4, [2] * 3]


def test_a_cupy_view_of_a_shared_tensor_goes_by_value_in_the_drop_in(programs):
    programs.call(send_a_cupy_view_of_a_lent_tensor)
