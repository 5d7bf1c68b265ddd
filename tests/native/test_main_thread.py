"""Looking at the main thread must not disturb it, whatever the garbage collector does meanwhile."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from otptorch.native import main_thread

# The main thread's stack keeps growing and shrinking, while garbage that releases the GIL keeps falling due.
LOOK_AMID_GARBAGE = """
import gc, random, signal, threading, time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from otptorch.runtime import link, stop_signal
from otptorch.training.rank.vitals import Vitals

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.0001)

def look():
    for _ in range(300):
        Garbage()
        {look}

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

vitals = Vitals()
vitals.watch_stack()
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(20)
looking = ThreadPoolExecutor().submit(look)
while not looking.done():
    descend(random.randrange(400))
looking.result()
"""


@pytest.mark.parametrize(
    "look",
    [
        "vitals._pulse(0)",
        "link.Link._tell_stack(SimpleNamespace(send=id), link.AskStack())",
        "stop_signal._is_prepared_for(signal.SIGINT)",
    ],
    ids=["a pulse", "a request for the stack", "a stop"],
)
def test_a_look_at_a_busy_main_thread_survives_a_collection(look):
    program = LOOK_AMID_GARBAGE.format(look=look)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def test_another_thread_sees_where_the_main_one_is_and_what_it_handles():
    with ThreadPoolExecutor() as other:
        assert other.submit(main_thread.exception).result() is None
        try:
            raise ValueError
        except ValueError as error:
            assert other.submit(main_thread.exception).result() is error
        stack, line = other.submit(main_thread.stack).result(), sys._getframe().f_lineno
    assert [number for code, number, _ in stack if code.co_filename == __file__] == [line]


@pytest.mark.parametrize("look", [main_thread.stack, main_thread.exception])
def test_the_collector_is_left_as_the_user_set_it(look):
    gc.disable()
    try:
        look()
        assert not gc.isenabled()
    finally:
        gc.enable()
    look()
    assert gc.isenabled()
