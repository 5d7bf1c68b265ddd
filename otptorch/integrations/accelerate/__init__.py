"""Accelerate's Accelerator, for `otptorch launch --replicas`. See docs/guides/accelerate.md.

accelerator.py  the class, with prepared.py for what `prepare` returns, and saving.py
loop.py         the script's own loop, turn by turn, with schedulers.py
replay.py       how a replacement's loop comes to the job's step, with history.py
"""

from otptorch.integrations.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
