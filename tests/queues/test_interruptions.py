"""An interruption while a message is opened is not its fault, unless it comes every time."""

import functools
import gc
import signal

import numpy as np
import pytest
import tensorhop
from support import finish
from support.heap_probes import started

raised = []


def interrupt(error_class, times):
    if len(raised) < times:
        raised.append(error_class)
        raise error_class
    return "opened"


class Interrupts:
    def __init__(self, error_class, times):
        self.arguments = error_class, times

    def __reduce__(self):
        return interrupt, self.arguments


@pytest.fixture(autouse=True)
def _nothing_raised_yet():
    raised.clear()


@pytest.mark.parametrize(("error_class", "survived"), [(SystemExit, 1), (KeyboardInterrupt, 3)])
@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_message_goes_back_with_its_tensors_only_so_often(error_class, survived, is_lasting):
    queue, shared = tensorhop.Queue(), tensorhop.share(np.arange(3))
    times = survived + is_lasting
    queue.put((np.arange(50_000), shared, Interrupts(error_class, times)))
    queue.put("next")
    for _ in range(times):
        with pytest.raises(error_class):
            queue.get_nowait()
    if not is_lasting:
        copy, by_reference, text = queue.get_nowait()
        assert text == "opened" and np.array_equal(copy, np.arange(50_000))
        assert np.shares_memory(by_reference, shared)
    assert queue.get_many(5) == ["next"]


def test_get_many_loses_none_of_the_messages_around_one_that_exits():
    queue = tensorhop.Queue()
    for number in range(600):
        queue.put(Interrupts(SystemExit, 9) if number == 400 else np.full(9_000, number))
    for _ in range(2):
        with pytest.raises(SystemExit):
            queue.get_many(1000)
    assert [array[-1] for array in queue.get_many(1000)] == [*range(400), *range(401, 600)]


def signal_once():
    if not raised:
        raised.append(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
    return "opened"


class Signals:
    def __reduce__(self):
        return signal_once, ()


def deletes_its_arguments(number, frame):
    del number, frame
    raise TimeoutError


def uninstalls_itself(_reason, *_arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


@pytest.mark.parametrize("before", [[], ["before"]])
@pytest.mark.parametrize(
    "handler", [deletes_its_arguments, functools.partial(uninstalls_itself, "late")]
)
def test_any_exception_of_a_signal_handler_is_raised_and_costs_no_message(handler, before):
    queue = tensorhop.Queue()
    for message in *before, Signals(), "after":
        queue.put(message)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            queue.get_many(3)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert queue.get_many(3) == [*before, "opened", "after"]


def test_an_interrupted_opening_that_is_kept_has_no_hold_on_the_next_one_s_values():
    queue = tensorhop.Queue()
    queue.put([np.ones(100_000, np.uint8), Interrupts(KeyboardInterrupt, 1)])
    with pytest.raises(KeyboardInterrupt) as with_the_first_array:
        queue.get()
    second, _ = queue.get()
    finish(started(int))
    second[:] = 9
    del with_the_first_array
    gc.collect()
    assert second.min() == 9
