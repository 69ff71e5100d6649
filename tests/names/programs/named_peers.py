"""The programs of test_names.py."""

import contextlib
import itertools
import os
import signal
import subprocess

import tensorhop


def wait_for(name):
    try:
        tensorhop.Queue.open(name, 0.05)
    except TimeoutError:
        print("ready")
    tensorhop.Queue.open(name).put("found")


def interrupt_the_wait_for(name):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        tensorhop.Queue.open(name)
    except KeyboardInterrupt:
        print("interrupted")


def hold_as_another_user(name):
    tensorhop.Queue(name=name)
    os.chdir(os.path.dirname(name))
    os.seteuid(65534)
    _queue = tensorhop.Queue(name="./queue")
    print("ready")
    input()


def in_a_container(outside, inside, abstract):
    import numpy as np

    assert os.getpid() == 1
    subprocess.check_call(["mount", "--bind", outside, inside])
    with contextlib.suppress(TimeoutError):
        tensorhop.Queue.open(abstract, 0).put("seen")
    queue = tensorhop.Queue.open(inside + "/queue", 60)
    queue.get()[:] = 7
    queue.put(tensorhop.share(np.arange(3)))


def share_both_ways(name):
    import numpy as np

    own = tensorhop.share(np.full(1000, 5))
    answers = tensorhop.Queue(name=name + "-answers")
    requests = tensorhop.Queue.open(name, 60)
    theirs = requests.get()
    theirs += 1
    answers.put((theirs, own))
    assert requests.get() == "written" and (own == 6).all() and (theirs == 2).all()
    requests.put(own)
    print("ready")
    input()


def send_for_ever(name):
    import numpy as np

    queue = tensorhop.Queue.open(name, 60)
    for number in itertools.count():
        queue.put(np.full(1 << 18, number))
