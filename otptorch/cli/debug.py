"""`otptorch debug`: pdb's prompt for a process of a live run that has reached a `breakpoint()`."""

import argparse
import os
import select
import socket
import sys
from contextlib import suppress

from otptorch.cli.options import Commands, add_existing_run_dir
from otptorch.controller import control

_CHUNK_BYTES = 1 << 16


def add_to(commands: Commands) -> None:
    summary = "attach to a process of a live run that has reached a breakpoint()"
    parser = commands.add_parser("debug", help=summary, description=summary)
    parser.set_defaults(perform=debug)
    add_existing_run_dir(parser)
    parser.add_argument("--replica", type=int, metavar="N", help="only a process of this replica")
    parser.add_argument("--rank", type=int, metavar="N", help="only this rank")
    parser.add_argument("--path", metavar="PATH", help="only the process at this path, or those beneath it")


def debug(options: argparse.Namespace) -> None:
    """Copy standard input to the controller and its answers back, until either of them ends."""
    request = control.Debug(options.replica, options.rank, options.path)
    with control.connected(options.run_dir, request) as sock, suppress(ConnectionResetError):
        # Nothing is sent before the first answer, or it could be read as a part of the request.
        answer = sock.recv(_CHUNK_BYTES)
        sock.settimeout(None)
        sources = [sock.fileno(), sys.stdin.fileno()]
        while answer:
            sys.stdout.buffer.write(answer)
            sys.stdout.flush()
            while sock.fileno() not in select.select(sources, [], [])[0]:
                typed = os.read(sys.stdin.fileno(), _CHUNK_BYTES)
                sock.sendall(typed)
                # Our input has ended. Tell the controller, and go on showing what it still sends.
                if not typed:
                    sock.shutdown(socket.SHUT_WR)
                    sources.remove(sys.stdin.fileno())
            answer = sock.recv(_CHUNK_BYTES)
