"""bad_wire.py PORT DELAY LOSS: carries a cut node's frames late, and loses some, until its input ends.

It does netem's job, which many kernels are built without.
"""

import random
import selectors
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress

_ALL_PROTOCOLS, _SOL_PACKET = 3, 263
# Frames keep their offload header, and our own are not heard again.
_PACKET_VNET_HDR, _PACKET_IGNORE_OUTGOING = 15, 23


def tap(name):
    sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    for option in (_PACKET_VNET_HDR, _PACKET_IGNORE_OUTGOING):
        sock.setsockopt(_SOL_PACKET, option, 1)
    sock.bind((name, _ALL_PROTOCOLS))
    return sock


def carry(one, other, delay, loss):
    chance, in_flight, lost = random.Random(0), deque(maxlen=10_000), 0
    selector = selectors.PollSelector()
    for source, target in ((one, other), (other, one), (sys.stdin, None)):
        selector.register(source, selectors.EVENT_READ, target)
    while True:
        for key, _ in selector.select(in_flight[0][0] - time.monotonic() if in_flight else None):
            if key.data is None:
                return lost
            frame = key.fileobj.recv(1 << 17)
            if chance.random() < loss:
                lost += 1
            else:
                in_flight.append((time.monotonic() + delay, key.data, frame))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, target, frame = in_flight.popleft()
            with suppress(OSError):
                target.send(frame)


def ip(words):
    subprocess.run(["ip", "link", *words.split()], check=True)


if __name__ == "__main__":
    ip("add wire0 master br0 up type veth peer name wire1")
    try:
        ip("set wire1 up")
        print(carry(tap(sys.argv[1]), tap("wire1"), float(sys.argv[2]), float(sys.argv[3])))
    finally:
        ip("del wire0")
