"""How an injected fault reaches a rank's main thread."""

import subprocess
import sys

from tests.support import PATIENCE

HELD_UP = """
import socket, threading, time
from otptorch.runtime.link import Link
from otptorch.training.protocol.messages import Inject
from otptorch.training.rank import sabotage

def held_up(frame):
    if not delays:
        delays.append(0.2)
        time.sleep(delays[0])
    return False

delays, struck = [], []
sabotage.vitals.is_excused = held_up
sabotage.ACTIONS["abort"] = lambda: struck.append("abort")
sabotage.listen(link := Link(socket.socketpair()[0]))
threading.Timer(0.05, link._deliver, [Inject("abort")]).start()
while not struck:
    time.sleep(0.01)
print(struck)
"""


def test_a_fault_strikes_once_although_the_next_signal_interrupts_its_handler():
    result = subprocess.run([sys.executable, "-c", HELD_UP], capture_output=True, text=True, timeout=PATIENCE)
    assert (result.stdout, result.stderr) == ("['abort']\n", "")
