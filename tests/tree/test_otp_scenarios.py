"""Replays scenarios recorded from Erlang/OTP 29 through the public API. See tests/data/README.md."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest
import trio
import trio.testing

import otptorch as otp
from tests.tree import model

SCENARIOS = [
    json.loads(line)
    for line in (Path(__file__).parent.parent / "data/otp_scenarios.jsonl").read_text().splitlines()
]


class Replay:
    def __init__(self, root):
        self.events = []
        self.attempts = Counter()
        self.inboxes = {}
        self.paths = {}
        self.tree = None
        self.spec = self.build(root | {"restart": "permanent", "significant": False}, "")

    def build(self, node, prefix):
        options = {"restart": node["restart"], "significant": node["significant"]}
        if "children" not in node:
            return otp.Worker(node["id"], self.work, node, **options)
        self.paths[node["id"]] = path = prefix + node["id"]
        rules = {key: node[key] for key in ("strategy", "max_restarts", "auto_shutdown")}
        children = [self.build(child, f"{path}/") for child in node["children"]]
        return otp.Supervisor(node["id"], children, within=3600, **rules, **options)

    async def work(self, node, task_status):
        name = node["id"]
        self.attempts[name] += 1
        if self.attempts[name] in node["fail_starts"]:
            self.events.append(["start_failed", name])
            raise RuntimeError("failed to start")
        self.events.append(["start", name])
        self.inboxes[name], orders = trio.open_memory_channel(1)
        task_status.started()
        try:
            reason = await orders.receive()
        except trio.Cancelled:
            self.events.append(["stop", name])
            raise
        finally:
            del self.inboxes[name]
        if reason != "normal":
            raise otp.Shutdown if reason == "shutdown" else RuntimeError("crash")

    def running(self, name):
        try:
            handle = self.tree[self.paths[name]] if self.tree else None
        except KeyError:
            return None
        return handle if handle and handle.running else None

    async def perform(self, op):
        if op["op"] == "exit":
            if op["id"] not in self.inboxes:
                return "skipped"
            self.inboxes[op["id"]].send_nowait(op["reason"])
            return "ok"
        if not (supervisor := self.running(op["supervisor"])):
            return "skipped"
        try:
            await getattr(supervisor, op["op"])(self.build(op["spec"], "") if "spec" in op else op["id"])
        except otp.StartFailed:
            return "start_failed"
        except otp.ChildError as error:
            return error.code
        return "ok"

    async def hold(self, leave):
        try:
            async with otp.open_tree(self.spec) as self.tree:
                await leave.wait()
        except (otp.StartFailed, otp.GaveUp):
            pass

    async def settle(self, result):
        await trio.testing.wait_all_tasks_blocked()
        events, self.events = self.events, []
        root_alive = bool(self.running(self.spec.name))
        return {"events": events, "result": result, "alive": sorted(self.inboxes), "root_alive": root_alive}


async def check(scenario, nursery):
    replay, leave = Replay(scenario["tree"]), trio.Event()
    nursery.start_soon(replay.hold, leave)
    await trio.testing.wait_all_tasks_blocked()
    assert await replay.settle("ok" if replay.tree else "start_failed") == scenario["expect"]["boot"]
    for op, expected in zip(scenario["ops"], scenario["expect"]["ops"], strict=True):
        assert await replay.settle(await replay.perform(op)) == expected, op
    result = "ok" if replay.running(replay.spec.name) else "skipped"
    leave.set()
    assert await replay.settle(result) == scenario["expect"]["stop"]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario["name"])
async def test_behaves_as_otp_did(scenario, nursery):
    await check(scenario, nursery)


def test_the_model_predicts_every_recording():
    for scenario in SCENARIOS:
        assert model.predict(scenario["tree"], scenario["ops"]) == scenario["expect"], scenario["name"]


@pytest.mark.parametrize("seed", range(8))
async def test_behaves_as_the_model_predicts(seed, nursery):
    rng = random.Random(seed)
    for _ in range(50):
        await check(model.invent(rng), nursery)


def test_all_recordings_are_here():
    assert len(SCENARIOS) == 302
