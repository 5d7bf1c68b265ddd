"""REINFORCE with a mesh of rollout actors and a learner. The reward rises while the actors are killed.

The task: walk along a line to a goal. Each step that ends at the goal earns 1.
"""

import os
import random
import signal
from contextlib import suppress

import torch
import trio
from torch.distributions import Categorical

import otptorch as otp

EPISODES, STEPS, ROUNDS = 32, 12, 60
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


class Learner(otp.Actor):
    def __init__(self) -> None:
        self.policy = make_policy()
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.03)

    @otp.endpoint
    def weights(self) -> dict[str, torch.Tensor]:
        return self.policy.state_dict()

    @otp.endpoint
    def learn(self, batches: list[Batch]) -> float:
        states, actions, rewards = map(torch.cat, zip(*batches, strict=True))
        to_go = rewards.flip(1).cumsum(1).flip(1)
        loss = -(Categorical(logits=self.policy(states)).log_prob(actions) * (to_go - to_go.mean(0))).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return float(rewards.sum(1).mean())


async def main() -> None:
    preload, env = ["torch", "torch._dynamo"], {"OMP_NUM_THREADS": "1"}
    children = [
        otp.Mesh("learner", Learner, shape={"learners": 1}, preload=preload, env=env),
        otp.Mesh("rollouts", Rollout, shape={"workers": 3}, preload=preload, env=env),
    ]
    async with otp.open_tree(otp.Supervisor("root", children, max_restarts=20)) as tree:
        learner, rollouts = tree["root/learner"], tree["root/rollouts"]
        for number in range(1, ROUNDS + 1):
            batches = []
            with suppress(otp.ActorDied):  # The round goes on with the batches that it has.
                await rollouts.load.broadcast(await learner.weights.call_one())
                if number % 10 == 5 and (victim := random.choice(list(rollouts.pids().values()))):
                    os.kill(victim, signal.SIGKILL)
                    print(f"round {number}: killed pid {victim}")
                async for batch in rollouts.play.stream():
                    batches += [batch] if batch else []
            if batches:
                reward = await learner.learn.call_one(batches)
                if number == 1 or number % 10 == 0:
                    print(f"round {number}: reward {reward:.2f}")


if __name__ == "__main__":
    trio.run(main)
