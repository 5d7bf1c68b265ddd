"""Four replicas of a small Llama on this machine, with a fault every 20 s and a checkpoint every 100 steps.

    otptorch run supervisors/small_llama.py

Stop it with Ctrl-C and run it again: it resumes. For a real model, use `Titan(your_config)`.
"""

from otptorch.training import Checkpoints, DiLoCo, Faults, Timeouts, TrainingJob
from otptorch.training.demo import small_llama

job = TrainingJob(
    "llama",
    small_llama("outputs/small-llama", steps=400),
    replicas=4,
    min_replicas=2,
    sync=DiLoCo(every=20),
    checkpoints=Checkpoints("outputs/small-llama/checkpoints", every=100),
    timeouts=Timeouts(hang=10),
    faults=Faults(every=20, kinds=["kill", "exception", "hang"]),
)
