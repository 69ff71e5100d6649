"""Uses a named queue in an exit handler."""

import atexit
import sys

import tensorhop

atexit.register(lambda: print(queue.qsize()))
queue = tensorhop.Queue(name=sys.argv[1])
