"""Messages between Python and a Rust program."""

import contextlib
import queue

import numpy as np
import pytest
import tensorhop
from support import DEADLINE, wait_until

pytest_plugins = ["support.rust_examples"]


def grid():
    return np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize(
    "array",
    [grid(), grid().T, grid()[::-1, ::2], np.array(3, np.float32), grid()[:0]],
    ids=["contiguous", "transposed", "strided", "scalar", "empty"],
)
def test_a_tensor_goes_both_ways(echo, array):
    answer = echo.ask(array)
    assert type(answer) is np.ndarray
    np.testing.assert_array_equal(answer, array + 1, strict=True)


def test_a_map_goes_both_ways(echo):
    scalars = {"int": -(2**63), "float": 0.5, "flag": True, "text": "grüß", "raw": b"ab"}
    answer = echo.ask({"image": grid(), "nested": [(None, {"one": 1})], **scalars})
    assert answer.pop("image").tolist() == (grid() + 1).tolist()
    assert answer == {
        "int": 1 - 2**63,
        "float": 1.5,
        "flag": False,
        "text": "GRÜSS",
        "raw": b"ba",
        "nested": [[None, {"one": 2}]],
    }


def test_rust_reads_long_bytes_as_bytes(echo):
    data = bytes(range(256)) * 1000
    assert echo.ask([data, data, "a"]) == [data[::-1], data[::-1], "A"]


def test_rust_reads_a_torch_tensor(echo):
    import torch

    assert echo.ask(torch.from_numpy(grid()).t()).tolist() == (grid().T + 1).tolist()


def test_shared_tensors_go_by_reference_both_ways(echo):
    ours = tensorhop.share(grid())
    theirs = echo.ask(ours)
    assert (ours == grid() + 1).all() and (theirs == grid() + 2).all()
    assert tensorhop.is_shared(theirs)
    theirs[:] = 10
    assert (echo.ask(theirs) == 12).all() and (theirs == 11).all()


@pytest.mark.parametrize(
    ("request_", "why"),
    [({1, 2}, "pickled object"), ({1: 2}, "not a string"), (np.arange(3), "does not hold f32")],
)
def test_what_rust_cannot_read_is_an_error_there_and_blocks_nothing(echo, request_, why):
    assert why in echo.ask(request_)["error"]
    assert echo.ask(1) == 2


def test_shutdown_goes_both_ways_and_answers_outlive_their_sender(echo):
    echo.requests.put(tensorhop.share(grid()))
    echo.requests.shutdown()
    assert echo.process.wait(DEADLINE) == 0
    assert (echo.answers.get_nowait() == grid() + 2).all()
    with pytest.raises(tensorhop.ShutDown):
        echo.answers.get_nowait()


def test_a_rust_peer_killed_midway_tears_nothing(echo):
    for number in range(200):
        echo.requests.put(np.full(100_000, number, np.float32))
    wait_until(lambda: echo.answers.qsize() > 2)
    echo.process.kill()
    echo.process.wait()
    answers = echo.answers.get_many(200)
    assert all((answer == number).all() for number, answer in enumerate(answers, 1))
    left = []
    with contextlib.suppress(queue.Empty):
        left = echo.requests.get_many(200, timeout=0)
    assert len(answers) + len(left) in (199, 200)
