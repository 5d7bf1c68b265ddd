"""The views of real runs, while they go on."""

import itertools
import json
import logging
import os
import pty
import re
import select
import signal
import subprocess
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
import structlog
import trio

import otptorch as otp
from otptorch.controller import alerts
from otptorch.journal import events, read_events, read_runs
from otptorch.training import Timeouts
from tests.support import OTPTORCH, PATIENCE, wait_for
from tests.training.loops import loop_job


@contextmanager
def beside(run, name, *words, **options):
    options = {"stdout": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([OTPTORCH, name, run.run_dir, *words], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def chatter():
    logging.basicConfig(level="INFO", format="%(path)s #%(attempt)s %(message)s")
    logging.getLogger("mine").info("loaded %d", 3)
    logging.getLogger("mine").warning("my own", extra={"path": "/data"})
    logging.getLogger("mine").debug("too quiet")
    structlog.configure(processors=[otp.structlog_processor, structlog.processors.JSONRenderer()])
    thread = threading.Thread(target=lambda: structlog.get_logger().bind(shard=7).error("from a thread"))
    thread.start()
    thread.join()
    threading.Event().wait()


def hold_the_gil():
    print("holding")
    sum(itertools.repeat(0))


def idle():
    threading.Event().wait()


@pytest.mark.long
def test_records_stacks_follow_top_and_metrics_of_a_live_tree(otptorch, view):
    children = [otp.Process(name, idle, shutdown=0) for name in ("a", "b", "frozen")]
    children.append(otp.Process("private", chatter, env={"OTPTORCH_COPY_RECORDS": "0"}))
    run = otptorch(otp.Supervisor("root", [otp.Process("chatter", chatter), *children]))
    run.wait_for("logged", level="error")
    run.wait_for("child_started", path="root")
    pids = {event.path: event.pid for event in run.events("child_started")}
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return text.encode() in screen

    with ExitStack() as stack:
        for fd in (ours, theirs):
            stack.callback(os.close, fd)
        follower = stack.enter_context(beside(run, "logs", "--follow", "--json"))
        output = stack.enter_context(beside(run, "logs", "--follow", "--output", "--path", "root/chatter"))
        server = stack.enter_context(beside(run, "metrics", "--port", "0"))
        env = os.environ | {"TERM": "xterm"}
        top = stack.enter_context(beside(run, "top", "--every", "0.1", stdin=theirs, stdout=theirs, env=env))
        url = server.stdout.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        wait_for(lambda: shows("Nothing failed"))

        os.kill(pids["root/chatter"], signal.SIGKILL)
        again = run.wait_for("logged", level="error", attempt=2)
        assert (again.message, again.fields, again.path) == ("from a thread", {"shard": "7"}, "root/chatter")
        assert [event.message for event in run.events("logged", attempt=2)][:2] == ["loaded 3", "my own"]
        assert re.search(rf"chatter +running .* {again.pid} +2\n", view("tree", run.run_dir))
        wait_for(lambda: shows("was killed by SIGKILL; back in"))
        os.write(ours, b"q")
        wait_for(lambda: shows("\x1b[?1049l"))
        assert top.wait(PATIENCE) == 0
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            assert b'otptorch_incidents_total{cause="signal"} 1.0' in answer.read()

        os.kill(pids["root/frozen"], signal.SIGSTOP)
        stacks = view("why", run.run_dir, "--stacks")
        assert "2 processes: root/a, root/b" in stacks and "in idle" in stacks and "SIGSTOP" in stacks
        assert psutil.Process(pids["root/frozen"]).status() == psutil.STATUS_STOPPED

        run.process.terminate()
        run.wait(128 + signal.SIGTERM)
        followed = [
            json.loads(line)["seq"] for line in follower.communicate(timeout=PATIENCE)[0].splitlines()
        ]
        assert followed == [event.seq for event in run.events()]
        assert {event.path for event in run.events("logged")} == {"root/chatter"}
        printed = output.communicate(timeout=PATIENCE)[0]
    for line in (
        "root/chatter #2 loaded 3",
        "/data #2 my own",
        '{"shard": 7, "event": "from a thread", "path": "root/chatter", "attempt": 2}',
    ):
        assert f"[root/chatter #2] {line}" in printed


@pytest.mark.long
def test_a_process_that_holds_the_gil_gives_its_stack_and_lives(tmp_path, view, no_leftovers):
    with otp.start_tree(otp.Process("busy", hold_the_gil, shutdown=0), run_dir=tmp_path) as tree:
        wait_for(lambda: list(tmp_path.glob("output/*/busy.1.log")))
        assert "in hold_the_gil" in view("why", tmp_path, "--stacks") and tree["busy"].running
        view("stop", tmp_path, status=2)
        assert "the program that opened it" in view.errors


async def test_a_subscriber_that_blocks_and_raises_misses_nothing_and_harms_nothing(tmp_path, capfd):
    seen, may_go_on, restarted = [], threading.Event(), trio.Event()
    attempts = itertools.count()

    def alert(event):
        may_go_on.wait(PATIENCE)
        seen.append(event)
        if isinstance(event, events.Incident):
            raise RuntimeError("the pager is down")

    async def fail_once():
        if next(attempts) == 0:
            raise ValueError
        restarted.set()
        await trio.sleep_forever()

    async with otp.open_tree(
        otp.Supervisor("root", [otp.Worker("w", fail_once)]), run_dir=tmp_path, on_event=alert
    ):
        await restarted.wait()
        assert seen == []
        may_go_on.set()
    assert seen == list(read_events(tmp_path)) and "the pager is down" in capfd.readouterr().err
    with pytest.raises(otp.SpecError, match="plain function"):
        async with otp.open_tree(otp.Worker("w", fail_once), on_event=fail_once):
            pass


def trouble(replica):
    if (replica.index, replica.rank) == (1, 1):
        time.sleep(0.3)
    if (replica.index, replica.rank, replica.attempt) == (0, 1, 1) and Path("fail").exists():
        raise KeyError("no such shard")


@pytest.mark.thorough
def test_a_real_jobs_straggler_and_failure_are_told(otptorch, view):
    run = otptorch(loop_job({"during": trouble}, replicas=2, procs_per_host=2, timeouts=Timeouts(hang=2)))
    slow = run.wait_for("rank_slow")
    assert (slow.replica, slow.rank) == (1, 1)
    assert "in trouble" in wait_for(
        lambda: "in trouble" in (text := view("why", run.run_dir, "--stacks")) and text
    )
    (run.folder / "fail").touch()
    incident = run.wait_for("incident", where=lambda event: "no such shard" in str(event.cause))
    heal = run.wait_for("heal_finished", replica=0, after=incident)
    run.wait_for("quorum_changed", participants=[0, 1], after=heal)
    assert "2 of 2 replicas in the quorum" in view("top", run.run_dir)
    view("stop", run.run_dir)
    run.wait()
    told = view("why", run.run_dir)
    for words in (
        f"replica-1 rank 1 on {slow.host} is slow",
        f"{incident.culprit} raised KeyError",
        'raise KeyError("no such shard")',
        "rank 0, stopped with it",
        "job/replica-0 restarted trainers",
        f"healed from replica-1 at step {heal.step}",
        *heal.phases,
    ):
        assert words in told
    (state,) = read_runs(run.run_dir)
    assert 0 < state.jobs["job"].goodput(state.end) < 1


class Masking(logging.Formatter):
    def format(self, record):
        return super().format(record).replace("hunter2", "***")


def logger_with(name, formatter=None, handlers_filter=None):
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    if handlers_filter:
        handler.addFilter(handlers_filter)
    logger = logging.getLogger(name)
    logger.addHandler(handler)
    logger.propagate = False
    return logger


def discreet():
    def hide(record):
        record.args = ("***",)
        return "dropped" not in record.msg

    logging.basicConfig(level="INFO", format="{path} #{attempt} {message}", style="{")
    log = logging.getLogger("mine")
    log.info("before the filter", extra={"path": "/data"})
    log.addFilter(hide)
    for each in (log, logger_with("handled", handlers_filter=hide)):
        each.info("password %s", "hunter2")
        each.info("dropped %s", "hunter2")
    masked = logger_with("masked", Masking("%(message)s %(shard)s"))
    masked.info("nothing to hide", extra={"shard": 7, "token": "hunter2"})
    masked.info("token %s", "hunter2", extra={"shard": 8})
    masked.info("refused", exc_info=ValueError("hunter2"), extra={"shard": 9})

    structlog.get_logger().warning("by default", shard=7)
    assert not structlog.is_configured()
    steps = [structlog.contextvars.merge_contextvars, lambda _, __, fields: fields | {"token": "***"}]
    structlog.configure(processors=[*steps, otp.structlog_processor, structlog.processors.JSONRenderer()])
    structlog.contextvars.bind_contextvars(path="/data")
    structlog.get_logger().info("login", token="hunter2")
    for _ in range(400):
        log.info("chatter %s", 1)
    log.log(45, "the real %s", "error")


def test_the_copy_of_a_record_is_redacted_and_chatter_hides_no_error(tmp_path, no_leftovers):
    otp.run(otp.Process("p", discreet, restart="temporary"), run_dir=tmp_path, console=False)
    *records, last = read_events(tmp_path, events.Logged)
    assert [(each.logger, each.message, each.fields) for each in records[:8]] == [
        ("mine", "before the filter", {"path": "/data"}),
        ("mine", "password ***", {}),
        ("handled", "password ***", {}),
        ("masked", "nothing to hide", {"shard": "7"}),
        ("masked", "token *** 8", {"shard": "8"}),
        ("masked", "refused 9\nValueError: ***", {"shard": "9"}),
        ("structlog", "by default", {"shard": "7"}),
        ("structlog", "login", {"token": "***", "path": "/data"}),
    ]
    [output] = tmp_path.glob("output/*/p.1.log")
    printed = output.read_text()
    assert printed.count("/data #1 before the filter") == printed.count("p #1 password ***") == 1
    assert re.search(r"by default +attempt=1 path=p shard=7", printed)
    assert (last.message, last.level) == ("the real ***", "error") and last.thinned > 100
    assert "hunter2" not in (tmp_path / "events.jsonl").read_text()


def test_a_slow_subscriber_gets_the_alerts_at_the_end_and_is_told_what_it_missed(tmp_path, monkeypatch):
    monkeypatch.setattr(alerts, "_FLUSH_SECONDS", 0.01)
    seen = []

    def alert(event):
        seen.append(event.event)
        time.sleep(2 * (len(seen) == 1))
        raise SystemExit

    async def fail():
        raise ValueError

    with pytest.warns(match="missed"), pytest.raises(otp.GaveUp):
        otp.run(otp.Supervisor("root", [otp.Worker("w", fail)]), run_dir=tmp_path, on_event=alert)
    assert "incident" in seen and seen[-1] == "run_finished"
