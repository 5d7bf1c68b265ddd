"""A wrong spec is refused when it is made, and the message has the cure."""

import dataclasses
import functools
import math

import pytest

import otptorch as otp


async def work(*args):
    pass


async def needs(queue):
    pass


def blocking():
    pass


def worker(name="w", **options):
    return otp.Worker(name, work, **options)


def supervisor(*children, **rules):
    return otp.Supervisor("root", children, **rules)


WRONG = {
    "empty name": (lambda: worker(""), "such as 'feeder'"),
    "name with a slash": (lambda: worker("a/b"), "without '/'"),
    "name of dots": (lambda: worker(".."), "cannot be a name"),
    "name with a newline": (lambda: worker("a\n"), "printable"),
    "long name": (lambda: worker("é" * 101), "200 bytes"),
    "no name": (lambda: otp.Worker(work, 1), "cannot be a name"),
    "restart": (lambda: worker(restart="permanant"), "Did you mean 'permanent'?"),
    "negative grace": (lambda: worker(shutdown=-1), "seconds, 0 or more"),
    "OTP's word for no grace": (lambda: worker(shutdown="brutal_kill"), "seconds, 0 or more"),
    "no time to start": (lambda: worker(start_timeout=0), "more than 0"),
    "significant as text": (lambda: worker(significant="no", restart="transient"), "True or False"),
    "significant and permanent": (lambda: worker(significant=True), "Add restart='transient'"),
    "misspelt option": (lambda: worker(restrat="transient"), "Did you mean 'restart'?"),
    "keyword for the function": (lambda: otp.Worker("w", needs, queue=1), "functools.partial"),
    "sync function": (lambda: otp.Worker("w", blocking), "`async def`, or run it in its own process"),
    "not a function": (lambda: otp.Worker("w", None), "Worker(name, fn, x)"),
    "missing argument": (lambda: otp.Worker("w", needs), "Its arguments go after it"),
    "duplicate name": (lambda: supervisor(worker(), worker()), "Give each its own name"),
    "bare function": (lambda: supervisor(work), "Wrap a function in otp.Worker"),
    "child without a list": (lambda: otp.Supervisor("root", worker()), "go in a list"),
    "children in no order": (lambda: otp.Supervisor("root", {worker()}), "go in a list"),
    "children as None": (lambda: otp.Supervisor("root", None), "go in a list"),
    "strategy": (lambda: supervisor(strategy="one-for-all"), "Did you mean 'one_for_all'?"),
    "auto_shutdown": (lambda: supervisor(auto_shutdown=True), "Use one of 'never'"),
    "significant for nothing": (
        lambda: supervisor(worker(significant=True, restart="transient")),
        "Add auto_shutdown=",
    ),
    "negative budget": (lambda: supervisor(max_restarts=-1), "whole number, 0 or more"),
    "fractional budget": (lambda: supervisor(max_restarts=1.5), "whole number"),
    "empty window": (lambda: supervisor(within=0), "more than 0"),
    "window of NaN": (lambda: supervisor(within=math.nan), "more than 0"),
    "backoff": (lambda: supervisor(backoff="exponential"), "number of seconds"),
    "endless backoff": (lambda: supervisor(backoff=math.inf), "finite"),
    "backoff that shrinks": (lambda: otp.Backoff(factor=0.5), "Use 1 for a fixed wait"),
    "endless factor": (lambda: otp.Backoff(factor=math.inf), "Use 1 for a fixed wait"),
    "maximum below initial": (lambda: otp.Backoff(5, 1), "at least 5"),
    "jitter": (lambda: otp.Backoff(jitter="full"), "fraction from 0 to 1"),
    "decide as text": (lambda: supervisor(decide="restart"), "plain function"),
    "async decide": (lambda: supervisor(decide=work), "plain function"),
    "decide without a parameter": (lambda: supervisor(decide=blocking), "lambda exit:"),
    "on": (lambda: supervisor(on="slurm"), "Use an allocator"),
    "root": (lambda: otp.run([worker()]), "Pass an otp.Supervisor"),
}


@pytest.mark.parametrize(("make", "cure"), WRONG.values(), ids=WRONG)
def test_a_wrong_spec_is_refused_with_the_cure(make, cure):
    with pytest.raises(otp.SpecError) as caught:
        make()
    assert cure in str(caught.value)


async def test_start_child_checks_its_spec_and_the_supervisor_lives_on():
    async with otp.open_tree(supervisor()) as tree:
        for wrong in (work, worker(significant=True, restart="transient")):
            with pytest.raises(otp.SpecError):
                await tree["root"].start_child(wrong)
        assert tree["root"].running and tree["root"].children() == []


async def test_a_worker_can_be_any_async_callable():
    calls = []

    class Job:
        async def __call__(self, word):
            calls.append(word)

    functions = [(Job(), "object"), (Job().__call__, "method"), (functools.partial(Job(), word="partial"),)]
    workers = [otp.Worker(str(n), *call, restart="temporary") for n, call in enumerate(functions)]
    async with otp.open_tree(supervisor(*workers)):
        assert calls == ["object", "method", "partial"]


def test_a_spec_is_a_frozen_value():
    children = [worker()]
    spec = otp.Supervisor("root", children)
    children.clear()
    assert len(spec.children) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.max_restarts = 9
