"""Tying a new process to its own GPU, and to the CPUs near that GPU."""

import os
import traceback

from otptorch.runtime import wire


def bind(binding: wire.Binding) -> None:
    """Apply a binding, before this process has used a GPU or started a thread. Raises ValueError."""
    if binding.numa_mode:
        _bind_to_cpus(binding.gpu, binding.numa_mode)
    if binding.hides_other_gpus:
        _hide_all_but(binding.gpu)


def _hide_all_but(gpu: int) -> None:
    """Make the `gpu`th of the visible GPUs the only one, so that this process knows it as device 0."""
    # HIP reads either variable, and its own if both are set.
    variables = [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in os.environ]
    if not variables:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(gpu)
    for name in variables:
        devices = os.environ[name].split(",")
        if gpu >= len(devices):
            raise ValueError(
                f"--virtual-local-rank finds no GPU for local rank {gpu} in {name}={os.environ[name]}. "
                "Lower --nproc-per-node."
            )
        os.environ[name] = devices[gpu].strip()


def _bind_to_cpus(gpu: int, mode: str) -> None:
    """Confine this process to the CPUs that torchrun would choose for that GPU.

    torch's choosing starts the GPU runtime, after which no GPU could be hidden. So a fork does the choosing.
    """
    process = os.getpid()
    helper = os.fork()
    if helper == 0:
        try:
            from torch.numa import binding

            options = binding.NumaOptions(binding.AffinityMode(mode))
            cpus = binding._get_logical_cpus_to_bind_to(gpu_index=gpu, numa_options=options)
            os.sched_setaffinity(process, cpus)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    _, status = os.waitpid(helper, 0)
    if status:
        raise ValueError(
            f"--numa-binding finds no CPUs near GPU {gpu}. Give each rank a GPU, or leave the flag out."
        )
