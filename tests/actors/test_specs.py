import subprocess
import sys
import threading

import pytest

import otptorch as otp
from tests.actors.support import Puppet
from tests.support import ROOT

ONE = {"p": 1}


class Slicer(otp.Actor):
    @otp.endpoint
    def slice(self):
        pass


class Yielder(otp.Actor):
    @otp.endpoint
    def items(self):
        yield 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: otp.Mesh("m", Puppet(), shape=ONE), "Pass the class"),
        (lambda: otp.Mesh("m", dict, shape=ONE), "not a subclass of otp.Actor"),
        (lambda: otp.Mesh("m", Puppet, 1, 2, 3, shape=ONE), "cannot be made from these arguments"),
        (lambda: otp.Mesh("m", Puppet, shape=ONE, kwargs={"size": 1}), "unexpected keyword"),
        (lambda: otp.Mesh("m", Puppet, shape=ONE, on_start=1), "go in kwargs="),
        (lambda: otp.Mesh("m", Puppet, threading.Lock(), shape=ONE), "cannot be sent"),
        (lambda: otp.Mesh("m", Puppet, shape=4), "Name each dimension"),
        (lambda: otp.Mesh("m", Puppet, shape={}), "Name each dimension"),
        (lambda: otp.Mesh("m", Puppet, shape={"p": 0}), "size of p is 0"),
        (lambda: otp.Mesh("m", Puppet, shape={"p": 10**9}), "processes"),
        (lambda: otp.Mesh("m", Puppet, shape=ONE, mailbox=0), "mailbox is 0"),
        (lambda: otp.Mesh("m", Puppet, shape=ONE, strategy="one_for_al"), "Did you mean 'one_for_all'"),
        (lambda: otp.Mesh("m", Puppet, shape=ONE, distributed=True), "'cpu', 'cuda'"),
        (lambda: otp.Mesh("m", Puppet, shape=ONE, distributed="cpu", strategy="one_for_one"), "together"),
        (lambda: otp.Mesh("m", Slicer, shape=ONE), "cannot be named 'slice'"),
        (lambda: otp.Mesh("m", Yielder, shape=ONE), "is a generator"),
        (lambda: otp.endpoint(staticmethod(print)), "takes self"),
    ],
)
def test_a_wrong_spec_is_refused_with_the_cure(make, words):
    with pytest.raises(otp.SpecError, match=words):
        make()


def test_an_actor_is_an_ordinary_object_outside_a_mesh():
    assert Puppet().echo(3) == 3
    with pytest.raises(RuntimeError, match="not in a mesh"):
        _ = Puppet().coordinates


TYPED = """
from typing import assert_type

import otptorch as otp

class Counter(otp.Actor):
    @otp.endpoint
    def add(self, n: int) -> int:
        return n

    @otp.endpoint
    async def label(self, *, prefix: str) -> str:
        self.add("one")  # wrong
        await self.mesh.typed.add.broadcast(None)  # wrong
        return prefix + str(self.add(1)) + await self.label(prefix="")

async def main(tree: otp.Tree) -> None:
    counters: otp.MeshHandle[Counter] = tree["root/counters"]
    assert_type(await counters.typed.add.call(1), otp.Values[int])
    assert_type(await counters.slice(p=0).typed.label.call_one(prefix="a"), str)
    assert_type(counters.typed.add.blocking().choose(1), int)
    await counters.add.call("unchecked")
    await counters.typed.add.call("one")  # wrong
    await counters.slice(p=0).typed.label.call_one("a")  # wrong
    counters.typed.add.blocking().broadcast()  # wrong
    await counters.typed.subtract.call(1)  # wrong
"""


def test_mypy_checks_arguments_through_a_typed_handle(tmp_path):
    (program := tmp_path / "program.py").write_text(TYPED)
    # No library has a part in a handle's types, and reading torch's sources would take most of a minute.
    libraries = ["torch", "numpy", "matplotlib", "rich", "structlog", "cryptography", "kr8s", "httpx", "trio"]
    skipped = ",".join(f"{name}.*" for name in libraries)
    (config := tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nfollow_imports = silent\n"
        f"[mypy-{skipped}]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    argv = [sys.executable, "-m", "mypy", "--config-file", config, "--cache-dir", tmp_path / "cache", program]
    output = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True).stdout
    rejected = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    assert rejected == {n for n, line in enumerate(TYPED.splitlines(), 1) if "# wrong" in line}, output
