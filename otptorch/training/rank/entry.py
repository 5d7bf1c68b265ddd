"""Where every rank begins. It imports no torch itself, since a cold script must be the first to."""

import importlib
import os
from dataclasses import replace
from functools import partial
from typing import Any

from otptorch.runtime.imports import when_imported
from otptorch.runtime.link import ORDER_SECONDS, Ready, current_link
from otptorch.training.compat import torch_watchdog, triton_cache
from otptorch.training.rank import device_progress, sabotage
from otptorch.training.rank.servers import job_servers
from otptorch.training.rank.vitals import vitals
from otptorch.training.script import joining
from otptorch.training.script.integrated import IntegratedScript, launch
from otptorch.training.script.run import run_script
from otptorch.training.settings import RankSettings
from otptorch.training.workloads import Script, Titan, Workload


def _load(module: str) -> Any:
    """Import one of our modules that imports torch, which this one must not do at its top."""
    return importlib.import_module(f"otptorch.training.{module}")


def run_rank(workload: Workload) -> None:
    """A rank's main function: get its settings, begin to pulse, and run the workload."""
    link = current_link()
    sabotage.listen(link)
    link.send(Ready())
    settings = link.expect(RankSettings, timeout=ORDER_SECONDS)
    if settings.standby_for:
        link.identity = replace(link.identity, attempt=settings.standby_for)
    vitals.start(link, settings.timeouts)
    job_servers.find(link, settings)
    port = int(os.environ["MASTER_PORT"])
    # In a warm rank, torch is imported already, and each of these runs at once.
    when_imported("torch", lambda: _load("compat.dataloader_signals").apply())
    when_imported("torch", lambda: _load("compat.torch_rendezvous").apply(port))
    if settings.replicas:
        torch_watchdog.set_variables()
        device_progress.record_starts()
        when_imported("torch", partial(torch_watchdog.lengthen_timeouts, settings.timeouts, vitals))
    if settings.has_shared_compile_cache:
        triton_cache.keep_on_host()
    try:
        match workload:
            case Script():
                if settings.replicas:
                    when_imported("torchft", lambda: _load("script.scripted").take_over(settings))
                when_imported(
                    "torch", lambda: _load("rank.devices").require_gpus_at_first_step(settings.gpus)
                )
                launch.has_replicas = (settings.replicas or 1) > 1
                with joining.required(workload, settings):
                    run_script(workload)
            case Titan(config):
                _load("rank.devices").require_gpus(settings.gpus)  # Before a large model is built.
                _load("loop.replica").run(partial(_load("titan.trainer").train, config), settings)
            case IntegratedScript():
                _load("loop.replica").run(workload, settings, _load("loop.framework").FrameworkReplica)
            case function:
                _load("loop.replica").run(function, settings)
    finally:
        vitals.exiting()
