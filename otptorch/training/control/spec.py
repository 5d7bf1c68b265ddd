"""A training job's settings, and the checks that they can work."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Literal

from otptorch.cluster import Allocator, Local
from otptorch.runtime.process import ProcessChild
from otptorch.runtime.program import Program, check_env, check_preload
from otptorch.training.control.faults import MID_SNAPSHOT, Faults
from otptorch.training.control.programs import program_for
from otptorch.training.script.integrated import integrated
from otptorch.training.settings import Checkpoints, Collectives, EveryStep, Sync, Timeouts
from otptorch.training.workloads import Script, Titan, Workload
from otptorch.tree.checks import check_choice, check_count, check_seconds
from otptorch.tree.child import Restart
from otptorch.tree.exits import SpecError
from otptorch.tree.worker import check_call, is_async


@dataclass(frozen=True, eq=False)
class JobSpec(ProcessChild):
    """The fields of a `TrainingJob`, checked when it is made. That class's docstring describes them.

    They are apart from it so that the parts of a running job can read them, without importing the job that
    imports those parts.
    """

    workload: Workload
    _: KW_ONLY
    replicas: int | None = 1
    hosts_per_replica: int = 1
    procs_per_host: int = 1
    min_replicas: int = 1
    sync: Sync = field(default_factory=EveryStep)
    max_restarts: int = 3
    within: float = 600.0
    max_reallocations: int = 8
    standby: bool = False
    bad_samples: Literal["fail", "skip"] = "fail"
    on: Allocator = field(default_factory=Local)
    checkpoints: Checkpoints | None = None
    compile_cache: str | os.PathLike[str] | None = None
    timeouts: Timeouts = field(default_factory=Timeouts)
    faults: Faults | None = None
    collectives: Collectives = "torchft"
    check_gpus: bool = True
    check_drift: bool = True
    snapshots: bool = True
    preload: Sequence[str] | None = None
    env: Mapping[str, str] | None = None
    master_addr: str | None = None
    master_port: int = 0
    restart: Restart = "transient"
    shutdown: float = 120.0
    # What each rank runs, which is derived from the fields above.
    program: Program = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.workload, Script) and self.replicas is not None:
            # A script that imports an integration is run as a function of a Replica from here on.
            self._set(workload=integrated(self.workload) or self.workload)
        self._check_numbers()
        self._check_parts()
        self._check_workload()
        self._check_standby()
        env = check_env(self.label, self.env)
        if self._limits_threads:  # Other hosts may not inherit the controller's own value.
            env.setdefault("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS") or "1")
        self._set(compile_cache=self._cache_folder(env))
        preload = None if self.preload is None else check_preload(self.label, self.preload)
        torchft = self.replicas is not None
        program = program_for(self.label, self.workload, torchft=torchft, preload=preload, env=env)
        if not isinstance(self.workload, Script):
            # A Replica that loses the controller saves before it exits, and needs the time for that.
            program = replace(program, orphan_grace=self.shutdown)
        self._set(program=program)

    @property
    def _limits_threads(self) -> bool:
        """Whether ranks get one thread each by default, as under torchrun.

        Ranks that share a host, and each start a thread for every core, only slow each other down.
        """
        if not isinstance(self.on, Local):
            return self.procs_per_host > 1
        # The number of threads changes the order of a kernel's additions. So an exact job of one rank must
        # use as many as it would with more replicas.
        return self.ranks * (self.replicas or 1) > 1 or self.sync == EveryStep(exact=True)

    def _check_numbers(self) -> None:
        replicas = 1 if self.replicas is None else self.replicas
        check_count(self.label, "replicas", replicas, least=1)
        for name in ("hosts_per_replica", "procs_per_host", "min_replicas"):
            check_count(self.label, name, getattr(self, name), least=1)
        for name in ("max_restarts", "max_reallocations", "master_port"):
            check_count(self.label, name, getattr(self, name), least=0)
        check_seconds(self.label, "within", self.within)
        if self.shutdown == math.inf:
            raise SpecError(f"{self.label}: shutdown is infinite. Use a long time, such as 86400.")
        if self.min_replicas > replicas:
            raise SpecError(
                f"{self.label}: min_replicas is {self.min_replicas} but replicas is {replicas}, so it could "
                "never train. Lower min_replicas, or add replicas."
            )
        if self.master_port > 65535 or (self.master_port and replicas > 1):
            raise SpecError(
                f"{self.label}: master_port must be below 65536, and is for a job of one replica, since "
                "each has its own store. Leave it out to get a free port."
            )

    def _check_parts(self) -> None:
        """Refuse a setting of the wrong type, with an example of a right one."""
        examples = {
            "sync": (Sync, "DiLoCo(every=20), LocalSGD(every=20) or EveryStep()"),
            "on": (Allocator, "an allocator, such as Local()"),
            "checkpoints": (Checkpoints | None, "Checkpoints('ckpt', every=500)"),
            "timeouts": (Timeouts, "Timeouts(hang=60)"),
            "faults": (Faults | None, "Faults(every=60)"),
            "standby": (bool, "True or False"),
            "compile_cache": (str | os.PathLike | None, "a folder that all hosts mount"),
            "check_gpus": (bool, "True or False"),
            "check_drift": (bool, "True or False"),
            "snapshots": (bool, "True or False"),
        }
        for name, (kind, example) in examples.items():
            if not isinstance(getattr(self, name), kind):  # type: ignore[arg-type]
                raise SpecError(f"{self.label}: {name} is {getattr(self, name)!r}. Use {example}.")
        if self.collectives not in ("torchft", "native"):
            raise SpecError(f"{self.label}: collectives is {self.collectives!r}. Use 'torchft' or 'native'.")
        check_choice(self.label, "bad_samples", self.bad_samples, ("fail", "skip"))
        strikes_snapshots = self.faults and MID_SNAPSHOT in self.faults.kinds
        if strikes_snapshots and not (self.takes_snapshots and self.replicas == 1):
            raise SpecError(
                f"{self.label}: the fault {MID_SNAPSHOT!r} is for a job of one replica that takes snapshots. "
                "Leave it out."
            )

    def _check_workload(self) -> None:
        """Refuse what cannot be trained, and settings that this kind of workload would silently ignore."""
        match self.workload:
            case Script() if self.bad_samples != "fail":
                raise SpecError(f"{self.label}: a Script reads its own data. Leave out bad_samples.")
            case Script() if self.collectives == "native":
                raise SpecError(f"{self.label}: a Script makes its own process group. Leave out collectives.")
            case Script() if self.checkpoints or self.sync != EveryStep():
                raise SpecError(
                    f"{self.label}: a Script does its own syncing and saving, unless it has replicas and "
                    "imports one of otptorch.integrations. Leave out sync and checkpoints, or pass a "
                    "function of a Replica in its place."
                )
            case Script(kind="program") if self.replicas is not None:
                raise SpecError(
                    f"{self.label}: replicas need otptorch inside each rank, which a program does not have. "
                    "Name the Python script itself."
                )
            case Script(kind=how):
                if self.faults:
                    self.faults.check_possible(
                        has_lighthouse=self.replicas is not None, is_python=how != "program"
                    )
            case _ if self.replicas is None:
                raise SpecError(f"{self.label}: only a Script can run without replicas. Use replicas=1.")
            case Titan():
                pass
            case function if callable(function) and not is_async(function):
                check_call(self.label, function, ("replica",))
            case other:
                raise SpecError(
                    f"{self.label}: cannot train {other!r}. Use Titan(config), Script('train.py'), "
                    "or a plain function that takes a Replica."
                )

    def _check_standby(self) -> None:
        if self.standby and isinstance(self.workload, Script) and (self.replicas or 1) < 2:
            raise SpecError(
                f"{self.label}: a Script's standby gets its state from another replica. "
                "Use 2 or more replicas of a TorchFT script, or leave out standby."
            )
        if self.standby and self.master_port:
            raise SpecError(f"{self.label}: a standby has a store of its own. Leave out master_port.")

    def _cache_folder(self, env: Mapping[str, str]) -> Path | None:
        """Where `torch.compile` keeps its work, or None to leave that to torch.

        torch's own folder outlives a restart in place, but not a move to another host. So on a cluster the
        default is beside the checkpoints, which all hosts mount.
        """
        if self.compile_cache:
            return Path(self.compile_cache).expanduser().absolute()
        if not self.checkpoints or isinstance(self.on, Local) or "TORCHINDUCTOR_CACHE_DIR" in env:
            return None
        return Path(self.checkpoints.folder) / "compile-cache"

    @property
    def takes_snapshots(self) -> bool:
        """A Script has none whatever `snapshots` says, since its state is out of our reach."""
        return self.snapshots and not isinstance(self.workload, Script)

    @property
    def ranks(self) -> int:
        """How many ranks each replica has."""
        return self.hosts_per_replica * self.procs_per_host
