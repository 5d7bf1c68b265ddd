"""The rows of the benchmark: what each runs, and its targets. All take about 45 minutes."""

import statistics

from benchmarks.figures import Figure, compared, figure, pick, ratio, text

TRAINERS = ("otptorch", "monarch-tuned", "monarch", "ray-train-tuned", "ray-train", "torchrun")
BALLAST_MIB = 512
# The settings of overhead.py, and for each system the most that its step and its memory may be over DDP's.
OVERHEAD = [
    ("No limit", {"mbit": 0}, {"dealt": (1.03, 1.05), "plain": (1.05, None), "exact": (1.3, None)}),
    ("3 Gbit/s", {"mbit": 3000}, {"dealt": (1.03, 1.05), "plain": (1.05, None), "exact": (1.3, None)}),
    ("3 Gbit/s, frozen", {"mbit": 3000, "frozen": []}, {"plain": (1.03, 1.1)}),
    ("1 Gbit/s", {"mbit": 1000}, {"bf16": (0.7, None)}),
]


def kill_5s(sitting):
    """A kill every 5 s"""
    # The peers need more than 5 s to recover, so the clock's kills would overstate their time to rejoin.
    tuned = ("monarch-tuned", "ray-train-tuned")
    lone = {"otptorch": sitting.size(4, 1)} | dict.fromkeys(tuned, sitting.size(2, 1))
    results = {
        system: sitting.measure(
            "recovery",
            system,
            lone=lone.get(system, 0),
            every=5,
            kills=sitting.size(8 if system == "otptorch" else 4, 1),
        )
        for system in TRAINERS
    }
    alone = {system: results[system] for system in lone}
    yield compared("Goodput", results, "clocked", "goodput", at_least=0.97)
    yield compared("Survivors stall", results, "clocked", "stall_steps", unit="steps", at_most=1.2)
    yield compared("Rejoin after a lone kill", alone, "lone", "rejoin_s", unit="s")
    for peer, least in zip(tuned, (30, None), strict=True):
        sooner = ratio(*(pick(results, system, "lone", "rejoin_s") for system in (peer, "otptorch")))
        yield figure(f"Rejoin, sooner than {peer}", sooner, "x", at_least=least)
    yield compared("Steps that diverged", results, "diverged", at_most=0)


def kill_1s(sitting):
    """A kill every second"""
    results = {
        system: sitting.measure(
            "recovery", system, every=1, kills=sitting.size(24 if system == "otptorch" else 8, 2)
        )
        for system in TRAINERS
    }
    yield compared("Goodput", results, "clocked", "goodput", at_least=0.9)
    yield compared("Steps that diverged", results, "diverged", at_most=0)


def no_faults(sitting):
    """No faults"""
    # Each system takes each place in the order once, so that a drift of the machine's speed favours none.
    order = ["otptorch", "monarch", "ray-train", "torchrun"]
    paces = {system: [] for system in order}
    for turn in range(sitting.size(len(order), 1)):
        for system in order[turn:] + order[:turn]:
            if figures := sitting.measure("recovery", system, calm=sitting.size(4, 1)):
                paces[system].append(figures["step_ms"])
    medians = {system: statistics.median(runs) for system, runs in paces.items() if runs}
    spans = {
        system: f"{medians[system]:.1f} ms ({min(runs):.1f} to {max(runs):.1f})"
        for system, runs in paces.items()
        if runs
    }
    ours = spans.pop("otptorch", "none")
    yield Figure("Step: the median run, and the range", ours, "; ".join(map(" ".join, spans.items())))
    for system, label, limit in (
        ("monarch", "Monarch + TorchFT", 3),
        ("ray-train", "Ray Train + TorchFT", None),
        ("torchrun", "plain DDP", None),
    ):
        share = ratio(medians.get("otptorch"), medians.get(system))
        yield figure(f"Step, longer than under {label}", share and 100 * (share - 1), "%", at_most=limit)


def overhead(sitting):
    """A step beside DDP's"""
    for title, options, limits in OVERHEAD:
        results = {
            system: sitting.measure("overhead", system, **options, rounds=sitting.size(2, 1))
            for system in ("ddp", *limits)
        }
        for system, (most_time, most_memory) in limits.items():
            for key, what, unit, most in (
                ("step_ms", "step", "ms", most_time),
                ("peak_mib", "peak memory", "MiB", most_memory),
            ):
                ours, theirs = pick(results, system, key), pick(results, "ddp", key)
                line = figure(f"{title}, {system}: {what} over DDP's", ratio(ours, theirs), "x", at_most=most)
                yield line._replace(beside=f"{text(ours, unit)}; DDP {text(theirs, unit)}")
    alone, diloco, streaming = (
        sitting.measure("overhead", system, mbit=3000, rounds=sitting.size(2, 1))
        for system in ("alone", "diloco", "streaming")
    )
    ours, theirs = streaming.get("step_ms"), alone.get("step_ms")
    line = figure("3 Gbit/s, streaming: step over one process's", ratio(ours, theirs), "x", at_most=1.03)
    yield line._replace(beside=f"{text(ours, 'ms')}; alone {text(theirs, 'ms')}")
    yield figure("3 Gbit/s, streaming: peak memory", streaming.get("peak_mib"), "MiB")
    yield figure("3 Gbit/s, diloco: step", diloco.get("step_ms"), "ms")
    yield figure("3 Gbit/s, diloco: peak memory", diloco.get("peak_mib"), "MiB", at_most=320)


def memory(sitting):
    """Bytes in use, without the heap's holes"""
    ddp, dealt, diloco = (
        sitting.measure("overhead", system, rounds=1, live=[]).get("live_mib")
        for system in ("ddp", "dealt", "diloco")
    )
    yield figure("dealt", dealt, "MiB", beside={"DDP": ddp})
    yield figure("dealt, over DDP's", ratio(dealt, ddp), "x")
    yield figure("diloco", diloco, "MiB")


def dealt_kills(sitting):
    """Microbatches with a kill every 5 s"""
    figures = sitting.measure("dealt_kills", None, steps=sitting.size(120, 30))
    beside = {"no kills": figures.get("calm_s")}
    yield figure(f"Time with {figures.get('kills')} kills", figures.get("killed_s"), "s", beside=beside)
    yield figure(
        "Over the time with none", ratio(figures.get("killed_s"), figures.get("calm_s")), "x", at_most=1.1
    )
    for mib in (1, 128, 256):
        figures = sitting.measure("dealt_kills", None, steps=sitting.size(60, 30), ballast_mib=mib)
        yield figure(f"With {mib} MiB more state: a joiner's heal", figures.get("copy_s"), "s")
        yield figure("Survivors' stall for that heal", figures.get("stall_steps"), "steps", at_most=0.25)
        yield from _profile_of(figures, "A survivor's ms in the step")


def _profile_of(figures, title):
    """Takes the profile out of a script's figures, and gives a line for each of its columns."""
    yield from _as_printed({f"{title}, {name}": ms for name, ms in figures.pop("profile", {}).items()})


def slow_replica(sitting):
    """One of four replicas at a third of its speed"""
    figures = sitting.measure("slow_replica", None)
    yield figure("A step", figures.get("slow_s"), "s", beside={"before": figures.get("calm_s")})
    yield figure("Over a step before", ratio(figures.get("slow_s"), figures.get("calm_s")), "x", at_most=1.4)
    yield figure("Until it is dealt less", figures.get("waited_steps"), "steps")


def large_state(sitting):
    """512 MiB more state"""
    results = {
        system: sitting.measure("recovery", system, lone=sitting.size(kills, 1), ballast_mib=BALLAST_MIB)
        for system, kills in (("otptorch", 5), ("monarch-tuned", 1), ("ray-train-tuned", 1))
    }
    no_copy = {"unit": "MiB", "at_most": BALLAST_MIB // 4}
    yield compared("Survivors stall", results, "lone", "stall_steps", unit="steps", at_most=3)
    yield compared("Survivors stall as the replacement joins", results, "lone", "heal_steps", unit="steps")
    yield compared("Rise in a trainer's peak memory", results, "process_mib", **no_copy)
    yield compared("Rise in the machine's peak memory", results, "machine_mib", **no_copy)
    yield compared("Steps that diverged", results, "diverged", at_most=0)


def demo(sitting):
    """The TorchTitan demo"""
    figures = sitting.measure("demo", None, kills=sitting.size(3, 1))
    phases = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in figures.get("phases", {}).items())
    yield figure("From a kill to computing again", figures.get("computing_s"), "s", at_most=1.5)
    yield Figure("The seconds of its phases", phases or "none")
    yield figure("From a kill to the replacement's first sync", figures.get("commit_s"), "s")


def actors(sitting):
    """Actors"""
    results = {
        system: sitting.measure("actors", system, restarts=sitting.size(restarts, 1))
        for system, restarts in (("otptorch", 9), ("monarch", 3), ("ray", 3), ("floor", 9))
    }
    for name, key, unit, times in (
        ("Call", "call_us", "µs", 5),
        ("Call to 8 actors", "mesh8_us", "µs", 4),
        ("64 MiB tensor argument", "tensor_gbs", "GB/s", 10),
        ("Restart to first step", "restart_ms", "ms", 30),
    ):
        ours, *peers = (results[system].get(key) for system in ("otptorch", "monarch", "ray"))
        leads = [ratio(ours, peer) if unit == "GB/s" else ratio(peer, ours) for peer in peers]
        yield compared(name, results, key, unit=unit)
        lead = None if None in leads else min(leads)
        yield figure(f"{name}, faster than the better peer", lead, "x", at_least=times)


def supervision(sitting):
    """In-process supervision"""
    counts = sitting.size([1000, 10_000, 100_000], [100, 300])
    lines = sitting.run("supervision", restarts=sitting.size(2000, 50), children=counts)
    results = {count: {} for count in (None, *counts)}
    for line in lines:
        whole = sum(value for key, value in line.items() if key.endswith("_us"))
        results[line.get("children")][line["system"]] = line | {"whole_us": whole}
    yield compared("Restart", results[None], "restart_us", unit="µs")
    share = ratio(*(pick(results[None], system, "restart_us") for system in ("otptorch", "trio")))
    yield figure("Restart, over bare Trio's", share, "x", at_most=3)
    for count in counts:
        yield compared(f"Start, restart and stop, each of {count:,}", results[count], "whole_us", unit="µs")
    growth = ratio(*(pick(results[count], "otptorch", "whole_us") for count in (counts[-1], counts[0])))
    yield figure(f"A child among {counts[-1]:,}, over one among {counts[0]:,}", growth, "x", at_most=2)


def _by_case(lines):
    """Each line's figures, under the name that its first field gives it."""
    return {str(line.pop(next(iter(line)))): line for line in map(dict, lines)}


def _as_printed(cases):
    for case, figures in cases.items():
        words = (f"{k} {text(v) if isinstance(v, int | float) else v}" for k, v in figures.items())
        yield Figure(case, ", ".join(words))


def rounds(sitting):
    """Healing under DiLoCo"""
    sizes = sitting.size([64, 1024], [16, 64])
    cases = _by_case(sitting.run("rounds", mib=sizes, kills=sitting.size(3, 1)))
    for case, figures in cases.items():
        yield from _profile_of(figures, f"{case}: a survivor's ms in a sync")
    yield from _as_printed(cases)
    large = cases.get(f"{sizes[1]} MiB, a kill between syncs", {})
    yield figure("What a joiner copies", large.get("copied_mib"), "MiB", at_least=sizes[1] * 3 // 4)
    for key, what in (("copy_stall_s", "while a joiner copies"), ("stall_s", "up to its first sync")):
        stall = ratio(large.get(key), large.get("step_s"))
        yield figure(f"{sizes[1]:,} MiB: survivors' stall {what}", stall, "steps", at_most=0.25)
    yield figure("Syncs that diverged", max((c["diverged"] for c in cases.values()), default=None), at_most=0)


def journal(sitting):
    """The journal and its views"""
    count = sitting.size(1_000_000, 4000)
    cases = _by_case(sitting.run("journal", events=count))
    yield from _as_printed(cases)
    for what, key, unit, limit in (("Slowest", "seconds", "s", 5), ("Largest", "megabytes", "MB", 300)):
        worst = max((figures[key] for figures in cases.values() if key in figures), default=None)
        yield figure(f"{what} view of {count:,} events", worst, unit, at_most=limit)


def scale(sitting):
    """Scale"""
    cases = _by_case(sitting.run("scale", quick=sitting.size(None, [])))
    yield from _as_printed(cases)
    for hosts in (1, 4):
        few, many = (
            cases.get(f"{count} simulated hosts, as {count // hosts} replicas") for count in (8, 1024)
        )
        name = f"1,024 hosts, {hosts} to a replica"
        yield figure(f"{name}: controller's load", pick(many, "cores"), "cores", at_most=1)
        yield figure(f"{name}: controller's memory", pick(many, "mib"), "MiB", at_most=10**9 >> 20)
        yield figure(f"{name}: from a death to the next quorum", pick(many, "quorum_ms"), "ms", at_most=300)
        for key, what in (("restart_ms", "restart"), ("freed_ms", "freeing the others")):
            yield figure(
                f"{name}: {what}, over 8 hosts'", ratio(pick(many, key), pick(few, key)), "x", at_most=2
            )


def many_hosts(sitting):
    """100,000 ranks"""
    yield from _as_printed(_by_case(sitting.run("scale", only=sitting.size([25, 500], [2, 4]))))


ROWS = {
    row.__name__.replace("_", "-"): row
    for row in (
        kill_5s,
        kill_1s,
        no_faults,
        overhead,
        memory,
        dealt_kills,
        slow_replica,
        large_state,
        demo,
        actors,
        supervision,
        rounds,
        journal,
        scale,
        many_hosts,
    )
}
