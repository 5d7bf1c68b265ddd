"""A rank's GPU: insisting on it when the job is meant for one, and using it from several threads."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from otptorch.journal.causes import BadGpu
from otptorch.native.gpu import discovery
from otptorch.runtime.link import Failed, current_link

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CPU_ON_PURPOSE = "To train on the CPU, give the allocator gpus=0."


def require_gpus(asked: int | None) -> None:
    """End this rank if the job is meant for GPUs and torch cannot use any.

    `asked` is how many GPUs the allocator asked for on each host, or None if it takes what is there. The
    job is then meant for GPUs if this host has one, it is not hidden, and torch was built for it.

    Most programs fall back to the CPU without a word, where a large model would seem to train for ever.
    """
    if asked == 0 or torch.cuda.is_available():
        return
    is_built_for_gpus = bool(torch.version.cuda or torch.version.hip)
    if asked and not is_built_for_gpus:
        raise ImportError(
            f"This job has {asked} GPUs on each host, but torch {torch.__version__} is a build for the CPU. "
            f"Install a CUDA or ROCm build on the hosts. {_CPU_ON_PURPOSE}"
        )
    if asked or (is_built_for_gpus and discovery.has_gpu() and not discovery.hiding_variable()):
        problem = f"torch {torch.__version__} can use none, perhaps because the driver is too old for it"
        current_link().send(Failed(BadGpu("driver", f"{problem}. {_CPU_ON_PURPOSE.rstrip('.')}")))
        raise SystemExit(1)


def require_gpus_at_first_step(asked: int | None) -> None:
    """Call `require_gpus` at a script's first optimizer step.

    A script may choose its GPUs at any time before it trains, and asking torch sooner would fix the choice.
    """
    has_checked = False

    def check(*_: object) -> None:
        nonlocal has_checked
        if not has_checked:
            has_checked = True
            require_gpus(asked)

    register_optimizer_step_pre_hook(check)


def choose_device(asked: int | None) -> torch.device:
    """This rank's GPU, made current, or the CPU for a job that is not meant for GPUs."""
    require_gpus(asked)
    if torch.cuda.is_available():
        index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    return torch.device("cpu")


def current_gpu() -> int | None:
    """The calling thread's GPU, or None if this process uses none."""
    if torch.cuda.is_initialized():
        return torch.cuda.current_device()
    return None


def on_this_gpu(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap what another thread will run, so that it runs on the calling thread's GPU.

    A new thread starts on the first GPU, and would make a context there, which takes hundreds of megabytes
    from the rank that owns that GPU.
    """
    gpu = current_gpu()

    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        return function(*args, **kwargs)

    return run


def wait_for_gpu() -> None:
    """Wait for all of this GPU's streams.

    Call it before another thread, another stream or a NIC reads or writes tensors. None of those waits for
    the kernels that are still queued, and the user's code may have queued them on any stream.
    """
    if current_gpu() is not None:
        torch.cuda.synchronize()


def is_capturing() -> bool:
    """Whether what is queued now goes into a CUDA graph, and does not run."""
    return current_gpu() is not None and torch.cuda.is_current_stream_capturing()


def mark_stream() -> Any:
    """An event at the end of the work that is queued in the current stream, or None without a GPU."""
    if current_gpu() is None or is_capturing():
        return None
    event = torch.cuda.Event()
    event.record()
    return event


def new_stream() -> Any:
    """A stream on this GPU, or None without one."""
    return None if current_gpu() is None else torch.cuda.Stream()


def side_stream(after: Any = None) -> AbstractContextManager[object]:
    """Work in a new stream, which begins `after` a mark.

    In the default stream, copies to the host would take turns with training, or wait for a stuck collective.
    """
    stream = new_stream()
    if stream is None:
        return nullcontext()
    if after is not None:
        stream.wait_event(after)
    return torch.cuda.stream(stream)


@contextmanager
def finished_in(stream: Any, after: Iterable[Any]) -> Iterator[None]:
    """Work in that stream, `after` some marks, and wait until the device has done it."""
    if stream is None:
        yield
        return
    for mark in after:
        stream.wait_event(mark)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()
