"""A topic between processes: one order, forks, deaths and stops."""

import asyncio
import multiprocessing
import os
import queue
import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorhop
from support import DEADLINE, ROOT, command, finish, kill, wait_until

FORK = multiprocessing.get_context("fork")


def start(target, *args, context=FORK):
    (process := context.Process(target=target, args=args)).start()
    return process


def report_all(topic, results):
    results.put(list(topic.subscribe(4)))


def publish_by_name(name, me):
    topic = tensorhop.Topic.open(name, DEADLINE)
    for number in range(200):
        assert topic.publish((me, number), DEADLINE) == 3


def test_all_see_several_publishers_in_one_order():
    name, results = f"topic-{os.getpid()}", tensorhop.Queue()
    with tensorhop.Topic.open(name, create=True) as topic:
        contexts = (FORK, FORK, multiprocessing.get_context("spawn"))
        readers = [start(report_all, topic, results, context=each) for each in contexts]
        assert topic.wait_for_subscribers(3, DEADLINE) == 3
        finish(*[start(publish_by_name, name, me) for me in range(3)])
        topic.shutdown()
    first, *others = (results.get(timeout=DEADLINE) for _ in readers)
    finish(*readers)
    assert others == [first, first]
    for me in range(3):
        assert [number for sender, number in first if sender == me] == list(range(200))


def subscribe_and_idle(topic, maxsize):
    with topic.subscribe(maxsize):
        signal.pause()


@pytest.mark.parametrize("is_async", [False, True], ids=["blocking", "asyncio"])
def test_a_killed_subscriber_lets_go_of_a_publisher_that_waits(is_async):
    topic, results = tensorhop.Topic(), tensorhop.Queue()
    victim = start(subscribe_and_idle, topic, 1)
    topic.wait_for_subscribers(1, DEADLINE)
    assert topic.publish("fills") == 1

    def publish():
        results.put(asyncio.run(topic.publish_async(0)) if is_async else topic.publish(0))

    def is_waiting():
        processes = (each for heap in tensorhop.stats().heaps for each in heap.processes)
        return any(each.pid == publisher.pid and each.waiting for each in processes)

    publisher = start(publish)
    wait_until(is_waiting)
    # From here on, only the publisher can notice.
    kill(victim)
    assert results.get(timeout=DEADLINE) == 0
    finish(publisher)


def test_a_killed_subscriber_s_large_backlog_is_freed_with_no_further_call():
    topic = tensorhop.Topic()
    victim = start(subscribe_and_idle, topic, 0)
    topic.wait_for_subscribers(1, DEADLINE)
    for _ in range(6):
        topic.publish(np.zeros(4 << 20, np.uint8))
    kill(victim)
    wait_until(lambda: topic._figures().depth == 0, "an empty topic")


def test_a_forked_child_can_neither_use_nor_end_its_parent_s_subscription():
    topic = tensorhop.Topic()
    reader = topic.subscribe()
    topic.publish("the parent's")

    def misuse():
        with pytest.raises(ValueError, match=r"call subscribe\(\) on the topic here"):
            reader.get_nowait()
        reader.close()

    finish(start(misuse))
    assert topic.subscribers == 1 and reader.get_nowait() == "the parent's"


def test_a_forked_child_does_not_keep_a_subscription_alive():
    topic, told = tensorhop.Topic(), tensorhop.Queue()
    answers = tensorhop.Queue()

    def subscribe_and_fork():
        with topic.subscribe(1):
            if not os.fork():
                answers.put("forked")
                answers.put(told.get(timeout=DEADLINE))
                os._exit(0)
            signal.pause()

    parent = start(subscribe_and_fork)
    assert answers.get(timeout=DEADLINE) == "forked" and topic.publish("fills") == 1
    parent.kill()
    assert topic.publish("next", DEADLINE) == 0 and topic.subscribers == 0
    told.put("still there")
    assert answers.get(timeout=DEADLINE) == "still there"


def test_a_stopped_subscriber_keeps_its_place_and_top_names_it():
    topic = tensorhop.Topic()
    stopped, keen = start(subscribe_and_idle, topic, 2), topic.subscribe()
    topic.wait_for_subscribers(2, DEADLINE)
    os.kill(stopped.pid, signal.SIGSTOP)
    for number in range(2):
        assert topic.publish(number) == 2 and keen.get() == number
    with pytest.raises(queue.Full, match=f"process {stopped.pid} is full"):
        topic.publish(2, 0.1)
    shown = command.tensorhop("top", "--once", str(os.getpid())).stdout
    assert f"process {stopped.pid}: waiting 2/2, lags most" in shown and "2 subscribers" in shown


def test_a_short_soak():
    soak = [sys.executable, ROOT / "tests/soaks/soak_topic.py", "--kills", "60"]
    assert "no gap" in subprocess.check_output(soak, text=True, timeout=4 * DEADLINE)
