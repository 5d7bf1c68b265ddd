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


def before(replica):
    from otptorch.training.loop.averaging.exchange import Exchange
    from otptorch.training.loop.averaging.means import Means
    from otptorch.training.state.checkpoint.saving import Saver
    from otptorch.training.state.heal.channel import HealChannel

    probes.after(HealChannel, "send_tensor", lambda _: strike("donor"))
    probes.after(HealChannel, "receive_tensor", lambda _: strike("joiner"))
    probes.after(Saver, "save", lambda _: strike("save"))
    probes.after(Exchange, "headers", lambda _: strike("sync"))
    probes.after(Means, "sum", lambda _: strike("bucket"))
    strike("start-up")


def during(replica):
    if Path("enough").exists():
        strike("last step")
