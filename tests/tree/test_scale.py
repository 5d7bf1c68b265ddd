"""A child costs the same however many siblings it has. Calls are counted, because times would vary."""

import itertools
import sys

import trio

import otptorch as otp


def calls_for_each_child(count, run_dir):
    turns = [trio.Event() for _ in range(count + 1)]
    crashed = set()

    async def work(number):
        """One after another, each crashes, is restarted and returns."""
        if number == count - 1:
            turns[0].set()
        await turns[number].wait()
        if number not in crashed:
            crashed.add(number)
            raise RuntimeError
        turns[number + 1].set()

    workers = [otp.Worker(str(number), work, number, restart="transient") for number in range(count)]
    calls = itertools.count()
    sys.setprofile(lambda frame, *_: "otptorch/tree/" in frame.f_code.co_filename and next(calls))
    try:
        otp.run(otp.Supervisor("root", workers, max_restarts=count), run_dir=run_dir, console=False)
    finally:
        sys.setprofile(None)
    assert turns[count].is_set()
    return next(calls) / count


def test_the_cost_of_a_child_stays_flat(tmp_path):
    assert 0 < calls_for_each_child(300, tmp_path) < 1.1 * calls_for_each_child(30, tmp_path)
