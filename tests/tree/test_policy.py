"""The restart rules as a function: no tree, no clock."""

import pytest
import trio

import otptorch as otp
from otptorch.journal.causes import LostHost, Preempted
from otptorch.tree import policy
from otptorch.tree.child import Child


def child(**options):
    return otp.Worker("b", trio.sleep_forever, **options)


def react(decision="restart", *, history=(), now=100, significant=False, others=0, spoils=False, **rules):
    return policy.react(
        otp.Supervisor("root", **rules),
        ("a", "b", "c"),
        child(restart="transient", significant=significant),
        otp.Exit("root/b", 1, "crash", spoils_allocation=spoils),
        decision,
        other_significant=others,
        history=history,
        now=now,
    )


@pytest.mark.parametrize(
    ("restart", "restarted_after"),
    [("permanent", ["normal", "shutdown", "crash", "gave_up"]), ("transient", ["crash"]), ("temporary", [])],
)
def test_the_restart_type_says_which_exits_need_a_restart(restart, restarted_after):
    for reason in ("normal", "shutdown", "crash", "gave_up"):
        decision = policy.default_decision(child(restart=restart), otp.Exit("root/b", 1, reason))
        assert decision == ("restart" if reason in restarted_after else "stop")


def test_a_preemption_at_any_depth_is_restarted_for_free():
    below = otp.Exit("root/b/ranks", 1, "crash", Preempted())
    assert policy.default_decision(child(), otp.Exit("root/b", 1, "crash", last=below)) == "restart_free"


@pytest.mark.parametrize(
    ("strategy", "group"), [("one_for_one", "b"), ("one_for_all", "abc"), ("rest_for_one", "bc")]
)
def test_the_strategy_picks_the_group(strategy, group):
    assert react(strategy=strategy) == policy.Restart(tuple(group), counts=True)


def test_a_restart_counts_until_it_is_older_than_the_window():
    rules = {"history": (40, 70), "max_restarts": 2, "within": 60}
    assert react(now=100, **rules) == policy.GiveUp("3 failures in 60.0 s, with 2 restarts allowed")
    assert react(now=100.001, **rules) == policy.Restart(("b",), counts=True)


def test_a_free_restart_needs_no_budget():
    assert react("restart_free", max_restarts=0) == policy.Restart(("b",), counts=False)


@pytest.mark.parametrize("decision", ["restart", "restart_free", "escalate"])
def test_no_decision_restarts_under_escalate_or_on_spoiled_hosts(decision):
    assert isinstance(react(decision, strategy="escalate"), policy.GiveUp)
    assert react(decision, spoils=True) == policy.GiveUp("b needs new hosts")


@pytest.mark.parametrize(
    ("auto_shutdown", "significant", "others", "action"),
    [
        ("any_significant", False, 0, policy.Leave()),
        ("any_significant", True, 1, policy.ShutDown()),
        ("all_significant", False, 0, policy.Leave()),
        ("all_significant", True, 1, policy.Leave()),
        ("all_significant", True, 0, policy.ShutDown()),
    ],
)
def test_only_a_significant_child_that_stays_down_shuts_down(auto_shutdown, significant, others, action):
    assert react("stop", auto_shutdown=auto_shutdown, significant=significant, others=others) == action


async def test_a_host_lost_during_a_nested_start_goes_straight_to_the_holder_of_the_allocation(
    puppets, autojump_clock
):
    class Hosts:
        def request(self, context):
            puppets.log.append("request")
            return self

        async def release(self):
            puppets.log.append("release")

    class Remote(Child):
        async def run(self, context):
            if context.attempt == 2:
                return context.exit("crash", LostHost("no answer"))
            context.started()
            return await trio.sleep_forever()

    inner = otp.Supervisor("inner", [Remote("remote"), puppets.worker("a")], strategy="escalate")
    holder = otp.Supervisor("holder", [inner], on=Hosts(), restart="transient")
    async with otp.open_tree(otp.Supervisor("root", [holder])):
        assert await puppets.crash("a") == ["release", "request", "start a"]
