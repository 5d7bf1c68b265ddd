"""An actor that does whatever a test sends it, and ways to hold one up until the test says so."""

import os
import signal
import time
from contextlib import asynccontextmanager

import psutil
import trio

import otptorch as otp
from tests.support import PATIENCE, until


class Gate:
    """An actor blocks in `hold` until the test calls `open`."""

    def __init__(self, folder, name="gate"):
        self._reached, self._opened = folder / f"{name}.reached", folder / f"{name}.opened"

    def hold(self, _actor=None):
        self._reached.touch()
        deadline = time.monotonic() + PATIENCE
        while not self._opened.exists() and time.monotonic() < deadline:
            time.sleep(0.005)

    async def reached(self):
        await until(self._reached.exists)

    def open(self):
        self._opened.touch()


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


class Puppet(otp.Actor):
    def __init__(self, on_start=None, on_cleanup=None):
        self.notes = []
        self.on_cleanup = on_cleanup
        if on_start:
            on_start(self)

    @otp.endpoint
    def do(self, fn, *args):
        return fn(self, *args)

    @otp.endpoint
    def echo(self, value):
        return value

    @otp.endpoint
    def note(self, value):
        self.notes.append(value)

    @otp.endpoint
    def noted(self):
        return self.notes

    @otp.endpoint
    def pid(self):
        return os.getpid()

    def __cleanup__(self):
        if self.on_cleanup:
            self.on_cleanup(self)


class AsyncPuppet(Puppet):
    @otp.endpoint
    async def do_async(self, fn, *args):
        return await fn(self, *args)

    async def __cleanup__(self):
        await trio.lowlevel.checkpoint()
        super().__cleanup__()


def puppets(size=1, cls=Puppet, name="m", **options):
    return otp.Mesh(name, cls, shape=size if isinstance(size, dict) else {"p": size}, **options)


@asynccontextmanager
async def open_mesh(*args, **options):
    async with otp.open_tree(otp.Supervisor("root", [puppets(*args, **options)], max_restarts=50)) as tree:
        yield tree["root/m"]


def die(_actor):
    signal.raise_signal(signal.SIGKILL)


async def kill(pid):
    """Returns once its sockets are closed too, which the last of its threads does."""
    os.kill(pid, signal.SIGKILL)
    await until(lambda: not psutil.pid_exists(pid))


async def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    await until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
