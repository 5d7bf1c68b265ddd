"""What a terminal shows of a framework's script."""

import json
import os
import pty
import re
import select

import pytest

from tests.integrations.support import ENV, SCRIPTS
from tests.support import PATIENCE

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize(
    ("script", "options"),
    [("with_trainer.py", {}), ("with_lightning.py", {}), ("with_lightning.py", {"tqdm": True})],
    ids=["trainer", "lightning", "lightning with tqdm"],
)
def test_a_terminal_shows_one_bar_which_knows_the_last_step(otptorch, script, options):
    screen, device = pty.openpty()
    on_terminal = ["sh", "-c", f'exec "$@" >{os.ttyname(device)} 2>&1', "sh"]
    words = ["--replicas", 2, SCRIPTS / script, json.dumps({"batch": 4, "kills": [[0, 9]]} | options)]
    run = otptorch("launch", *words, env=ENV | {"TERM": "xterm"}, prefix=on_terminal)
    shown = b""
    while b"finished after" not in shown:
        assert select.select([screen], [], [], PATIENCE)[0], shown
        shown += os.read(screen, 1 << 16)
    run.wait()
    os.close(screen)
    os.close(device)

    text = shown.decode(errors="replace")
    ours = list(re.finditer(r"step \d+/24  loss \S+  \d replica", text))
    theirs = r"it/s|s/it"
    assert len(ours) > 1 and not re.search(theirs, text[ours[0].start() : ours[-1].end()])
    left_standing = "\n".join(line.rpartition("\x1b[K")[2] for line in text.split("\r\n"))
    assert not re.search(f"━|{theirs}", left_standing)
