"""Listing a job's own listeners on a test cluster, and calling each as its usual client would, with no proof.

As a program, it calls each HOST:PORT among its arguments. It then needs only the standard library.
"""

import json
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

# The size of a challenge, and of a proof.
PART = 32
NONCE = b"ping"
GREETINGS = {
    # torch's store: the query that validates a client, and a ping.
    "store": struct.pack("=BIB", 0, 0x3C85F7CE, 13) + NONCE,
    # The Lighthouse and Managers: HTTP/2's preface, and empty settings.
    "grpc": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]),
    # The Lighthouse's status page, and checkpoint servers.
    "http": b"GET /status HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n",
}
# An entrance with another key: its request, a challenge and a wrong proof. Its client's words follow.
GREETINGS |= {f"tunnelled {name}": b"\xf0" + bytes(2 * PART) + words for name, words in GREETINGS.items()}
SILENCE_SECONDS = 1.5


def call(target, greeting):
    host, _, port = target.rpartition(":")
    heard = b""
    with socket.create_connection((host, int(port)), 30) as sock, suppress(TimeoutError, ConnectionError):
        sock.sendall(greeting)
        sock.settimeout(SILENCE_SECONDS)
        while len(heard) < 4096 and (data := sock.recv(4096)):
            heard += data
    return heard


def kind_of(name, heard):
    """What an answer shows of its server, or None if it holds no more than a refusal."""
    if name.endswith("store") and heard.endswith(NONCE):
        return "store"
    if b"HTTP/1." in heard[: 2 * PART + 7]:
        return "http"
    if heard[:2] == b"\0\0" and heard[3:9] == b"\4\0\0\0\0\0":
        return "grpc"
    is_tls_alert = heard[:2] == b"\x15\x03" and len(heard) == 7
    if len(heard) in (0, PART, 2 * PART) or is_tls_alert:
        return None
    return f"unknown: {heard[:80]!r}"


def answers(targets):
    """For each target, the kinds of answer that it gives."""
    calls = [(target, name) for target in targets for name in GREETINGS]
    with ThreadPoolExecutor(len(calls)) as pool:
        kinds = list(pool.map(lambda each: kind_of(each[1], call(each[0], GREETINGS[each[1]])), calls))
    found = {target: set() for target in targets}
    for (target, _), kind in zip(calls, kinds, strict=True):
        found[target] |= {kind} - {None}
    return {target: sorted(kinds) for target, kinds in found.items()}


if __name__ == "__main__":
    print(json.dumps(answers(sys.argv[1:])))
