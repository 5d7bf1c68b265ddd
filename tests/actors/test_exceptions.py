"""An endpoint's exception, as its caller gets it."""

import builtins
import errno
import json
import pickle
import sys
import threading
import traceback
import types
from concurrent.futures import Future
from dataclasses import dataclass

import pytest

import otptorch as otp
from otptorch.actors.transport.exceptions import pack_exception, rebuild_exception
from otptorch.actors.transport.packing import unpack
from tests.actors.support import open_mesh

BUILT_IN = {cls for cls in vars(builtins).values() if isinstance(cls, type) and issubclass(cls, Exception)}
ARGUMENTS = {
    UnicodeDecodeError: ("utf-8", b"\xff", 0, 1, "why"),
    UnicodeEncodeError: ("ascii", "é", 0, 1, "why"),
    UnicodeTranslateError: ("é", 0, 1, "why"),
    ExceptionGroup: ("why", [KeyError(1)]),
}


def carried(error):
    return rebuild_exception("root/m/0", "do", unpack(pack_exception(error, b"").data))


class Refusal(LookupError):
    def __new__(cls, user, *, code):
        return super().__new__(cls)

    def __init__(self, user, *, code):
        super().__init__(f"{user} may not")
        self.code = code
        self.lock = threading.Lock()
        self.weights = bytes(1 << 20)

    @property
    def message(self):
        return "its own"

    def __len__(self):
        return 0


@dataclass(frozen=True)
class Frozen(Exception):
    step: int


class Final(ValueError):
    def __init_subclass__(cls):
        raise TypeError("final")


def test_every_built_in_class_can_be_caught_and_printed():
    for cls in BUILT_IN - {StopIteration, StopAsyncIteration}:
        original = cls(*ARGUMENTS.get(cls, ["why"]))
        error = carried(original)
        assert isinstance(error, cls) and isinstance(error, otp.ActorError), cls
        assert (error.path, error.type) == ("root/m/0", cls.__name__)
        assert "why" in "".join(traceback.format_exception(error))
        assert str(error).startswith(f"do() of root/m/0 raised {cls.__name__}")


def test_arguments_and_attributes_arrive():
    assert carried(KeyError("absent", 2)).args == ("absent", 2)
    missing = carried(FileNotFoundError(errno.ENOENT, "gone", "weights.pt"))
    assert (missing.errno, missing.filename) == (errno.ENOENT, "weights.pt")
    assert carried(json.JSONDecodeError("bad", "{\n]", 2)).lineno == 2
    assert carried(Frozen(7)).step == 7


def test_what_cannot_travel_is_left_behind():
    error = carried(Refusal("ada", code=403))
    assert isinstance(error, Refusal) and (error.code, error.message) == (403, "ada may not")
    assert not hasattr(error, "lock") and not hasattr(error, "weights")
    assert carried(KeyError(threading.Lock())).args[0].startswith("<unlocked")
    future = Future()
    future.set_exception(error)
    with pytest.raises(Refusal):
        future.result()


def test_a_class_that_the_caller_lacks_gives_way_to_its_bases_and_is_not_imported(monkeypatch):
    module = types.ModuleType("only_in_the_actor")
    module.Odd = type("Odd", (KeyError, ValueError), {"__module__": module.__name__})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        data = pack_exception(module.Odd("why"), b"").data
    error = rebuild_exception("root/m/0", "do", unpack(data))
    assert isinstance(error, KeyError) and isinstance(error, ValueError) and error.type == "Odd"
    # A caller further up may have it.
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert isinstance(carried(error), module.Odd)
    assert isinstance(carried(Final()), ValueError)


@pytest.mark.parametrize("original", [StopIteration(), StopAsyncIteration(), otp.ActorDied("far", "died")])
def test_a_class_that_would_mislead_the_caller_is_not_taken(original):
    error = carried(original)
    assert type(error) is otp.ActorError and error.type == type(original).__name__


def test_a_group_can_be_split_and_stays_an_actor_error():
    keys, rest = carried(ExceptionGroup("two", [KeyError("a"), OSError("b")])).split(KeyError)
    assert keys.exceptions[0].args == ("a",) and isinstance(rest.exceptions[0], OSError)
    assert isinstance(keys, otp.ActorError) and isinstance(rest, otp.ActorError)


def test_it_can_be_pickled():
    for original in (KeyError("absent"), StopIteration()):
        error = carried(original)
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), copy.args, str(copy)) == (type(error), error.args, str(error))


async def test_a_local_class_comes_back_through_two_actors(no_leftovers):
    class OverBudget(Exception):
        def __init__(self, spent, allowed):
            super().__init__(f"{spent} of {allowed}")
            self.spent = spent

    def fail(_actor):
        raise OverBudget(3, 2)

    async with open_mesh(2) as mesh:
        with pytest.raises(OverBudget, match=r"root/m/0 raised ActorError: do\(\) of root/m/1") as caught:
            await mesh.slice(p=0).do.call_one(lambda a: a.mesh.slice(p=1).do.blocking().call_one(fail))
    assert isinstance(caught.value, otp.ActorError) and caught.value.spent == 3
