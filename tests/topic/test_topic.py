"""A topic in one process: order, bounds, privacy, threads and asyncio."""

import asyncio
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorhop
from support import DEADLINE, wait_until


def figures(topic):
    channels = (channel for heap in tensorhop.stats().heaps for channel in heap.channels)
    (found,) = (each for each in channels if repr(topic).startswith(f"<Topic {each.id}:"))
    return found


def until_waiting(operation):
    def waits():
        processes = (each for heap in tensorhop.stats().heaps for each in heap.processes)
        return any(each.waiting and each.waiting.operation == operation for each in processes)

    wait_until(waits, f"a wait in {operation}")


def array(size, value=0):
    return np.full(size, value, np.uint8)


def test_each_gets_every_message_from_its_subscription_on_and_drains_after_shutdown():
    topic = tensorhop.Topic()
    assert topic.publish("for nobody") == 0
    early = topic.subscribe()
    assert topic.publish(0) == 1
    late = topic.subscribe()
    assert [topic.publish(number) for number in range(1, 600)] == [2] * 599
    assert (early.qsize(), late.qsize(), topic.subscribers) == (600, 599, 2)
    assert early.get_many(400) == list(range(400))
    topic.shutdown()
    with pytest.raises(tensorhop.ShutDown):
        topic.publish("too late")
    assert list(late) == list(range(1, 600)) and list(early) == list(range(400, 600))
    assert list(topic.subscribe()) == [] and figures(topic).depth == 0
    with pytest.raises(tensorhop.ShutDown):
        early.get_nowait()


@pytest.mark.parametrize("size", [8, 40_000, 1 << 20])
@pytest.mark.parametrize("make", [np.empty, tensorhop.empty], ids=["plain", "shared"])
def test_a_message_is_one_snapshot_and_each_reader_s_is_private(size, make):
    topic, source = tensorhop.Topic(), make(size, np.uint8)
    readers = [topic.subscribe() for _ in range(4)]
    source[:] = 7
    topic.publish({"data": source})
    source[:] = 8
    assert size <= figures(topic).host_bytes < size + 4096
    kept = []
    for number, reader in enumerate(readers):
        kept.append(reader.get_nowait()["data"])
        assert (kept[-1] == 7).all() and not tensorhop.is_shared(kept[-1])
        kept[-1][:] = number
    assert [set(each) for each in kept] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize("bound", [{"maxsize": 2}, {"maxbytes": 20_000}])
def test_a_full_subscription_keeps_a_message_from_everybody(bound):
    topic = tensorhop.Topic()
    free, viewer = topic.subscribe(), topic.subscribe(2, overflow="drop_oldest")
    slow = topic.subscribe(**bound)
    topic.publish(array(10_000, 1))
    topic.publish(array(10_000, 2))
    assert slow.full() and not free.full()
    for timeout in (0, 0.01):
        with pytest.raises(queue.Full, match="subscription of process"):
            topic.publish(array(10_000, 9), timeout)
    assert (free.qsize(), viewer.dropped) == (2, 0)
    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(topic.publish, array(10_000, 3), DEADLINE)
        until_waiting("put")
        assert slow.get()[0] == 1 and publishing.result() == 3
        publishing = pool.submit(topic.publish, array(10_000, 4), DEADLINE)
        until_waiting("put")
        slow.close()
        assert publishing.result() == 2
    assert [each[0] for each in free.get_many(9)] == [1, 2, 3, 4]


def test_dropping_is_for_each_subscription_and_frees_what_all_have_missed():
    topic = tensorhop.Topic()
    with topic.subscribe(2, overflow="drop_oldest") as by_count:
        by_bytes = topic.subscribe(maxbytes=3 << 12, overflow="drop_oldest")
        for number in range(10):
            assert topic.publish(array(4096, number), 0) == 2
        assert figures(topic).depth == 3
        assert [(each.depth, each.dropped) for each in figures(topic).subscribers] == [
            (3, 7),
            (2, 8),
        ]
        topic.publish(array(1 << 20, 10))
        assert [each[0] for each in by_count.get_many(9)] == [9, 10]
        assert [each[0] for each in by_bytes.get_many(9)] == [10]
    assert (by_count.dropped, by_bytes.dropped) == (9, 10)


def test_small_messages_cannot_keep_a_large_one_out():
    topic = tensorhop.Topic()
    reader = topic.subscribe(maxbytes=10_000)
    topic.publish(array(1024))
    with ThreadPoolExecutor() as pool:
        large = pool.submit(topic.publish, array(1 << 20), DEADLINE)
        until_waiting("put")
        with pytest.raises(queue.Full):
            topic.publish(array(1024), 0)
        assert [len(reader.get(timeout=DEADLINE)) for _ in range(2)] == [1024, 1 << 20]
        assert large.result() == 1


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "collected"])
def test_the_end_of_a_subscription_frees_its_backlog(is_closed):
    topic = tensorhop.Topic()
    before, reader = tensorhop.stats().used_bytes, topic.subscribe()
    for _ in range(600):
        topic.publish(array(1000))
    if is_closed:
        reader.close()
    else:
        del reader
    assert topic._figures().depth == 0 and topic.subscribers == 0
    assert tensorhop.stats().used_bytes <= before


def test_closing_wakes_a_thread_that_waits_and_never_gives_it_another_s_message():
    topic = tensorhop.Topic()
    reader = topic.subscribe()
    with ThreadPoolExecutor() as pool:
        getting = pool.submit(reader.get, timeout=DEADLINE)
        until_waiting("get")
        reader.close()
        heir = topic.subscribe()
        assert topic.publish("the heir's") == 1
        with pytest.raises(ValueError, match="closed"):
            getting.result()
    assert heir.get_nowait() == "the heir's" and repr(reader) == "<Subscription closed>"


def test_threads_share_a_subscription_and_each_message_goes_to_one():
    topic = tensorhop.Topic()
    reader = topic.subscribe(3)
    with ThreadPoolExecutor() as pool:
        shares = [pool.submit(list, reader) for _ in range(3)]
        for number in range(500):
            topic.publish(number, DEADLINE)
        topic.shutdown()
    assert sorted(each for share in shares for each in share.result()) == list(range(500))


FAILURES = []


def fail_if_told():
    if FAILURES:
        raise FAILURES.pop()
    return "opened"


class Fragile:
    def __reduce__(self):
        return fail_if_told, ()


def test_an_interrupted_opening_loses_nothing_and_a_failed_one_only_its_own_message():
    topic = tensorhop.Topic()
    interrupted, failing = topic.subscribe(), topic.subscribe()
    for message in (1, Fragile(), 3):
        topic.publish(message)
    assert failing.get() == 1
    FAILURES.append(ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        failing.get_many(9)
    assert failing.get_many(9) == [3]
    FAILURES.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        interrupted.get_many(9)
    topic.publish(4)
    assert interrupted.qsize() == 4 and interrupted.get_many(9) == [1, "opened", 3, 4]


def test_waiting_for_subscribers():
    topic = tensorhop.Topic()
    with pytest.raises(TimeoutError, match="0 of 1 subscribers"):
        topic.wait_for_subscribers(1, 0.01)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(topic.wait_for_subscribers, count, DEADLINE) for count in (1, 2)]
        until_waiting("join")
        with topic.subscribe():
            assert waits[0].result() == 1
            topic.shutdown()
            with pytest.raises(tensorhop.ShutDown):
                waits[1].result()


def test_bad_input_says_what_to_do():
    topic = tensorhop.Topic()
    with pytest.raises(ValueError, match="needs a maxsize or maxbytes"):
        topic.subscribe(overflow="drop_oldest")
    with pytest.raises(ValueError, match="give 'block' or 'drop_oldest'"):
        topic.subscribe(overflow="evict")
    readers = [topic.subscribe() for _ in range(1024)]
    with pytest.raises(ValueError, match="at most 1024 subscriptions"):
        topic.subscribe()
    for send in (pickle.dumps, topic.publish):
        with pytest.raises(TypeError, match=r"call subscribe\(\) in the process that reads"):
            send(readers[0])
    with pytest.raises(TypeError):
        topic.publish(threading.Lock())
    assert readers[0].empty() and topic.publish(None) == 1024


def test_asyncio():
    async def read(reader):
        return [await reader.get_async(DEADLINE) for _ in range(50)]

    async def main():
        topic = tensorhop.Topic()
        readers = [topic.subscribe(1), topic.subscribe(maxbytes=200), topic.subscribe()]
        reading = asyncio.gather(*map(read, readers))
        assert [await topic.publish_async(number, DEADLINE) for number in range(50)] == [3] * 50
        assert await reading == [list(range(50))] * 3
        with pytest.raises(queue.Empty):
            await readers[0].get_async(0.01)
        await topic.publish_async("fills")
        with pytest.raises(queue.Full):
            await topic.publish_async("times out", 0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(topic.publish_async("is cancelled"), 0.01)
        assert await readers[2].get_many_async(9) == ["fills"]
        ending = asyncio.ensure_future(readers[2].get_async(DEADLINE))
        await asyncio.sleep(0)
        topic.shutdown()
        with pytest.raises(tensorhop.ShutDown):
            await ending

    asyncio.run(main())
