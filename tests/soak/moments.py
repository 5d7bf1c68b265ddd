"""Deaths at the worst moments. A file arms one, and the first rank to get there takes it."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from tests.training import probes


def strike(moment):
    with suppress(FileNotFoundError):
        Path(f"armed-{moment}").unlink()
        probes.note("struck", moment=moment, at=time.time())
        os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)


def _after(kind, name, moment):
    original = getattr(kind, name)

    def hooked(*args, **options):
        result = original(*args, **options)
        strike(moment)
        return result

    setattr(kind, name, hooked)


def before(replica):
    from otptorch.training.loop.exchange import Exchange
    from otptorch.training.rank.channel import Channel
    from otptorch.training.state.checkpoints import Checkpointer

    _after(Channel, "send_tensor", "donor")
    _after(Channel, "receive_tensor", "joiner")
    _after(Checkpointer, "save", "save")
    _after(Exchange, "rows", "sync")
    strike("start-up")


def during(replica):
    if Path("enough").exists():
        strike("last step")
