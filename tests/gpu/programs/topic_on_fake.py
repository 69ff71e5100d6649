"""The programs of test_topic.py that run on the fake driver."""

import queue

import tensorhop
from support import DEADLINE, finish, kill, wait_until
from support.fake_cuda import call, calls, device_array, on, spawn, values
from support.heap_probes import MIB, idle, raises

from .readers_on_fake import can_write


def read(topic):
    got = list(topic.subscribe())
    assert [values(array)[-1] for array in got] == [1, 2, 3] and not any(map(can_write, got))
    assert calls("cuMemCreate", "cuMemcpyDtoDAsync_v2") == 0, "a reader made a copy"


def one_copy():
    topic, source = tensorhop.Topic(), device_array(0, MIB, 0)
    readers, own = [spawn(read, topic) for _ in range(2)], topic.subscribe()
    topic.wait_for_subscribers(3, DEADLINE)
    for number in (1, 2, 3):
        values(source)[:] = number
        assert topic.publish(source) == 3
        with on(0):
            call("cuStreamSynchronize", None)
    topic.shutdown()
    finish(*readers)
    assert 3 * MIB <= tensorhop.stats().heaps[0].channels[0].device_bytes < 4 * MIB
    own.close()
    wait_until(lambda: not tensorhop.stats().heaps[0].device_pool_bytes, "an empty pool")


def publish_behind_a_paused_stream(topic):
    array = device_array(0, MIB, 1)
    with on(0):
        call("fakeStreamPause", None)
    topic.publish(array)
    topic.publish("next")
    return array


def pending():
    topic = tensorhop.Topic()
    readers = [topic.subscribe(), topic.subscribe(maxbytes=4 * MIB)]
    _source = publish_behind_a_paused_stream(topic)
    for reader, timeout in zip(readers, (0, 0.05), strict=True):
        with raises(queue.Empty):
            reader.get(timeout=timeout)
    with on(0):
        call("fakeStreamResume", None)
    for reader in readers:
        assert values(reader.get(timeout=DEADLINE))[-1] == 1 and reader.get() == "next"


def publish_and_idle(topic):
    _source = publish_behind_a_paused_stream(topic)
    idle()


def killed():
    topic = tensorhop.Topic()
    readers, publisher = [topic.subscribe(), topic.subscribe()], spawn(publish_and_idle, topic)
    wait_until(lambda: readers[0].qsize() == 2)
    kill(publisher)
    for reader in readers:
        with raises(tensorhop.TensorhopError):
            reader.get(timeout=DEADLINE)
        assert reader.get_nowait() == "next"
