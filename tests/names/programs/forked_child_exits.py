"""A forked child exits while its parent holds a name."""

import os
import sys

import tensorhop

queue = tensorhop.Queue(name=sys.argv[1])
if os.fork() == 0:
    sys.exit()
assert os.wait()[1] == 0
tensorhop.Queue.open(sys.argv[1], 60).put(1)
assert queue.get_nowait() == 1
