"""REINFORCE with a fault-tolerant learner and rollout actors. The reward rises while both are killed.

The task: walk along a line to a goal. Each step that ends at the goal earns 1.
"""

import os
import random
import signal
from contextlib import suppress
from functools import partial

import torch
import trio
from torch.distributions import Categorical

import otptorch as otp
from otptorch.training import Replica, TrainingJob

REPLICAS, EPISODES, STEPS, ROUNDS = 2, 48, 12, 60
Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def make_policy() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))


class Rollout(otp.Actor):
    def __init__(self) -> None:
        self.policy, self.has_weights = make_policy(), False

    @otp.endpoint
    def load(self, weights: dict[str, torch.Tensor]) -> None:
        self.policy.load_state_dict(weights)
        self.has_weights = True

    @otp.endpoint
    def play(self) -> Batch | None:
        if not self.has_weights:  # A replacement that started after the last push.
            return None
        offset, steps = torch.randint(-3, 4, (EPISODES, 1)).float(), []
        for _ in range(STEPS):
            action = Categorical(logits=self.policy(offset)).sample()  # Left, stay or right.
            seen, offset = offset, offset + action[:, None] - 1
            steps.append((seen, action, (offset[:, 0] == 0).float()))
        states, actions, rewards = (torch.stack(column, 1) for column in zip(*steps, strict=True))
        return states, actions, rewards


class Learner:
    """What the rest of the program may ask of the trainer. Calls run between two of its steps."""

    def __init__(self) -> None:
        self.policy, self.reward = make_policy(), 0.0
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.03)

    @otp.endpoint
    def weights(self) -> dict[str, torch.Tensor]:
        return self.policy.state_dict()

    @otp.endpoint
    def last_reward(self) -> float:
        return self.reward

    @otp.endpoint
    def set_lr(self, lr: float) -> None:
        self.optimizer.param_groups[0]["lr"] = lr

    def backward(self, batch: Batch) -> None:
        states, actions, rewards = batch
        to_go = rewards.flip(1).cumsum(1).flip(1)
        log_probs = Categorical(logits=self.policy(states)).log_prob(actions)
        (-(log_probs * (to_go - to_go.mean(0))).mean()).backward()
        self.reward = float(rewards.sum(1).mean())


def train(rollouts: otp.Actors[Rollout], replica: Replica) -> None:
    """Each replica learns from a rollout actor of its own, until the tree is stopped."""
    learner = Learner()
    replica.manage(learner.policy, learner.optimizer)
    replica.serve(learner)
    play = rollouts.slice(workers=replica.index).play.blocking()
    for _ in replica.steps(10**9):
        learner.optimizer.zero_grad()
        with suppress(otp.ActorDied):  # The step goes on with the other replicas' batches.
            batch = play.call_one()
            if batch:
                learner.backward(batch)
        replica.step()


async def main() -> None:
    env = {"OMP_NUM_THREADS": "1"}
    mesh = otp.Mesh("rollouts", Rollout, shape={"workers": REPLICAS}, preload=["torch"], env=env)
    async with otp.open_tree(otp.Supervisor("root", [mesh], max_restarts=20)) as tree:
        rollouts = tree["root/rollouts"]
        await tree["root"].start_child(TrainingJob("learner", partial(train, rollouts), replicas=REPLICAS))
        job = tree["root/learner"]
        for number in range(1, ROUNDS + 1):
            with suppress(otp.ActorDied):  # The next round makes up for this one.
                await rollouts.load.broadcast(await job.trainer.weights.call_one())
            if number % 10 == 0 or number == 2:
                with suppress(otp.ActorDied):
                    print(f"round {number}: reward {await job.trainer.last_reward.call_one():.2f}")
            if number == ROUNDS // 2:
                await job.trainer.set_lr.broadcast(0.01)
            if number == 15:
                print(f"round {number}: killed {job.inject('kill', replica=0)}")
            elif number % 10 == 5 and (victim := random.choice(list(rollouts.pids().values()))):
                os.kill(victim, signal.SIGKILL)
                print(f"round {number}: killed the rollout actor with pid {victim}")


if __name__ == "__main__":
    trio.run(main)
