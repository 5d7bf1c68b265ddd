"""OTP's rules as plain sequential code, and random scenarios to try them on.

It shares nothing with otptorch. The recordings vouch for it, and it stands in for OTP beyond them.
"""

import itertools
from collections import Counter

SETTINGS = {
    "strategy": ["one_for_one", "one_for_all", "rest_for_one"],
    "auto_shutdown": ["never", "any_significant", "all_significant"],
    "max_restarts": [0, 1, 2, 3, 3],
}


class Child:
    def __init__(self, spec, parent):
        self.spec, self.parent = spec, parent
        self.running = False
        self.children = []
        self.restarts = 0

    def walk(self):
        if self.running:
            yield self
            for child in self.children:
                yield from child.walk()

    def forget_if_temporary(self):
        if self.spec["restart"] == "temporary":
            self.parent.children.remove(self)


class Model:
    def __init__(self, tree):
        self.root = Child(tree, None)
        self.attempts = Counter()
        self.events = []

    def start(self, child):
        name = child.spec["id"]
        if "children" in child.spec:
            child.children = [Child(spec, child) for spec in child.spec["children"]]
            child.restarts, child.running = 0, True
            if not all(map(self.start, child.children)):
                self.stop(child)
        else:
            self.attempts[name] += 1
            child.running = self.attempts[name] not in child.spec["fail_starts"]
            self.events.append(["start" if child.running else "start_failed", name])
        return child.running

    def stop(self, child):
        for below in reversed(child.children):
            self.stop(below)
        if child.running and "children" not in child.spec:
            self.events.append(["stop", child.spec["id"]])
        child.running = False

    def exit(self, child, reason):
        child.running = False
        if not (parent := child.parent):
            return
        restart = child.spec["restart"]
        if restart == "permanent" or (restart == "transient" and reason == "crash"):
            goes_on = self.restart(parent, child)
        else:
            child.forget_if_temporary()
            mode = parent.spec["auto_shutdown"]
            others = any(other.running and other.spec["significant"] for other in parent.children)
            goes_on = not child.spec["significant"] or (mode == "all_significant" and others)
        if not goes_on:
            self.stop(parent)
            self.exit(parent, "shutdown")

    def restart(self, parent, failed):
        while failed:
            parent.restarts += 1
            if parent.restarts > parent.spec["max_restarts"]:
                return False
            group = {
                "one_for_one": [failed],
                "one_for_all": parent.children[:],
                "rest_for_one": parent.children[parent.children.index(failed) :],
            }[parent.spec["strategy"]]
            for child in reversed(group):
                self.stop(child)
                child.forget_if_temporary()
            failed = next((c for c in group if c in parent.children and not self.start(c)), None)
        return True

    def perform(self, op):
        name = op.get("supervisor") or op["id"]
        if not (target := next((c for c in self.root.walk() if c.spec["id"] == name), None)):
            return "skipped"
        if op["op"] == "exit":
            self.exit(target, op["reason"])
            return "ok"
        name = op["spec"]["id"] if "spec" in op else op["id"]
        return self.request(op, target, next((c for c in target.children if c.spec["id"] == name), None))

    def request(self, op, parent, child):
        match op["op"]:
            case "start_child" if child:
                return "already_started" if child.running else "already_present"
            case "start_child":
                if not self.start(child := Child(op["spec"], parent)):
                    return "start_failed"
                parent.children.append(child)
            case _ if not child:
                return "not_found"
            case "terminate_child":
                self.stop(child)
                child.forget_if_temporary()
            case _ if child.running:
                return "running"
            case "restart_child":
                return "ok" if self.start(child) else "start_failed"
            case "delete_child":
                parent.children.remove(child)
        return "ok"

    def alive(self):
        return sorted(child.spec["id"] for child in self.root.walk() if "children" not in child.spec)

    def step(self, result):
        events, self.events = self.events, []
        return {"events": events, "result": result, "alive": self.alive(), "root_alive": self.root.running}

    def boot(self):
        return self.step("ok" if self.start(self.root) else "start_failed")

    def shut_down(self):
        result = "ok" if self.root.running else "skipped"
        self.stop(self.root)
        return self.step(result)


def predict(tree, ops):
    model = Model(tree)
    boot = model.boot()
    return {"boot": boot, "ops": [model.step(model.perform(op)) for op in ops], "stop": model.shut_down()}


def invent(rng):
    """A scenario in the recordings' format, with deeper trees and longer lives than theirs."""
    numbers = itertools.count()
    members = {}

    def options(parent):
        restart = rng.choice(["permanent", "permanent", "transient", "temporary"])
        allowed = restart != "permanent" and parent["auto_shutdown"] != "never"
        return {"restart": restart, "significant": allowed and rng.random() < 0.4}

    def worker(parent):
        fails = [attempt for attempt in range(1, 8) if rng.random() < (0.15 if attempt > 1 else 0.02)]
        return {"id": f"w{next(numbers)}", "fail_starts": fails, **options(parent)}

    def supervisor(depth):
        spec = {"id": f"s{next(numbers)}"} | {key: rng.choice(values) for key, values in SETTINGS.items()}
        spec["children"] = [
            supervisor(depth - 1) | options(spec) if depth and rng.random() < 0.4 else worker(spec)
            for _ in range(rng.choice([0, 1, 2, 2, 3, 3, 4]))
        ]
        members[spec["id"]] = [*spec["children"], worker(spec), worker(spec)]
        return spec

    tree = supervisor(3) | {"restart": "permanent", "significant": False, "max_restarts": rng.randint(2, 9)}
    model, ops = Model(tree), []
    model.boot()
    while model.root.running and len(ops) < 30:
        parent = rng.choice(list(members))
        child = rng.choice(members[parent])
        kind = rng.choice(["exit", "exit", "terminate_child", "restart_child", "delete_child", "start_child"])
        if kind == "exit" and model.alive():
            reason = rng.choice(["normal", "shutdown", "crash", "crash"])
            ops.append({"op": kind, "id": rng.choice(model.alive()), "reason": reason})
        elif kind in ("exit", "start_child"):
            spec = rng.choice([spec for spec in members[parent] if "children" not in spec])
            ops.append({"op": "start_child", "supervisor": parent, "spec": spec})
        else:
            ops.append({"op": kind, "supervisor": parent, "id": child["id"]})
        model.perform(ops[-1])
    return {"tree": tree, "ops": ops, "expect": predict(tree, ops)}
