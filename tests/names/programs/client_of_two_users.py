"""Connects to a name as root and as nobody, and says who was given descriptors."""

import os
import socket
import sys

for user in (0, 65534):
    os.seteuid(user)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.connect("\0" + sys.argv[1])
        print(bool(socket.recv_fds(client, 100, 10)[1]))
