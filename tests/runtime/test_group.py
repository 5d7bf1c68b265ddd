"""A group's account of its members, in whatever order they start and end."""

import random
from unittest.mock import Mock

import otptorch as otp
from otptorch.journal.journal import Journal
from otptorch.runtime import link, wire
from otptorch.runtime.group import Group
from otptorch.runtime.program import Program
from otptorch.tree.node import Node, Shared

SIZE = 50


def new_group(nursery):
    context = Node(otp.Command("p", ["true"]), None, Shared(Journal(), nursery)).begin(None)
    return Group(context, Program(), size=SIZE)


async def test_a_group_is_ready_and_ended_with_its_last_member_in_any_order_and_across_an_adoption(nursery):
    first, second = new_group(nursery), new_group(nursery)
    first._hosts = [Mock(launcher=None)]
    first._place_ranks()
    first._make_members()
    members = random.Random(0).sample(first.members, SIZE)
    for member in members:
        assert not first.are_all_ready and not first.is_running
        member._receive(link.Ready())
    assert first.are_all_ready and first.is_running

    members[0]._hear(wire.Ended(0, None))
    second.adopt(first)
    assert first.members == [] and first.have_all_ended
    assert second.are_all_ready and not second.is_running
    for member in reversed(members[1:]):
        assert not second.have_all_ended
        member._hear(wire.Ended(0, None))
    assert second.have_all_ended
