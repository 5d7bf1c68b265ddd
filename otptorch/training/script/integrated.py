"""A script that trains through one of `otptorch.integrations`.

To its job it is a function of a Replica, so the job syncs, heals and saves it. The job must know that before
any rank starts, so the script's source is read for the import.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from otptorch.training.script import joining
from otptorch.training.script.cold import sets_up_framework
from otptorch.training.script.reading import imported
from otptorch.training.script.run import run_script
from otptorch.training.workloads import Script

_INTEGRATIONS = [f"otptorch.integrations.{name}" for name in ("transformers", "lightning", "accelerate")]


class _ScriptLaunch:
    """What an integration knows of the job that runs its script. A process has one of these, `launch`."""

    def __init__(self) -> None:
        # None under plain Python, and in a job without replicas.
        self.replica: Any = None
        # This is true in any rank of a job of several replicas, even if its script was taken for a TorchFT
        # one.
        self.has_replicas = False
        # Called when the script has run to its end.
        self.on_return: Callable[[], None] = lambda: None
        self._waiting: list[Callable[[], None]] = []

    def when_begun(self, action: Callable[[], None]) -> None:
        """Call `action` once there is a replica. An integration may be imported before that, in the warm
        parent.
        """
        if self.replica is None:
            self._waiting.append(action)
        else:
            action()

    def begin(self, replica: Any) -> None:
        self.replica = replica
        for action in self._waiting:
            action()


launch = _ScriptLaunch()


@dataclass(frozen=True)
class IntegratedScript:
    """Such a script as a function of a Replica, with the modules that its warm parent imports."""

    script: Script
    preload: tuple[str, ...]

    @property
    def files(self) -> list[str]:
        return self.script.files

    def __call__(self, replica: Any) -> None:
        launch.begin(replica)
        with joining.required(self.script, replica._settings):
            self._run()

    def _run(self) -> None:
        try:
            run_script(self.script)
        except SystemExit as exit:
            # `sys.exit(main())` is a script's ordinary end.
            if not exit.code:
                launch.on_return()
            raise
        launch.on_return()


def integrated(script: Script) -> IntegratedScript | None:
    """The workload to run in this script's place, if it uses an integration.

    It does if the script or a module beside it imports one, or if an argument names one.
    """
    if script.kind == "program":
        return None
    # LightningCLI imports a class that an argument names, as in `--trainer.strategy.class_path=CLASS`.
    named = [module for module in _INTEGRATIONS if any(f"{module}." in word for word in script.args)]
    modules = named or imported(script, _INTEGRATIONS)
    if not modules:
        return None
    preload = [] if sets_up_framework(script) else modules
    return IntegratedScript(script, ("otptorch.training.loop.framework", *preload))
