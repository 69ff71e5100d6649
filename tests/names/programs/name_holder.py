"""Holds a name until a line of input comes. With a second argument, it forks first."""

import os
import sys
import time

import tensorhop

queue = tensorhop.Queue(3, name=sys.argv[1])
queue.put("hello")
if sys.argv[2:] and os.fork() == 0:
    print("ready")
    time.sleep(600)
if not sys.argv[2:]:
    print("ready")
input()
