"""The CPUs and memory that a Slurm job gets when its settings name none."""

import re

import pytest

import otptorch as otp
from otptorch.cluster import Slurm
from otptorch.cluster.slurm_sizes import Share, UserChoices, share_of_a_gpu
from tests.testbed import Testbed

NODES = """\
NodeName=a CPUEfctv=96 CPUTot=104 Gres=gpu:h100:8(S:0,1),shard:64 RealMemory=1032000 MemSpecLimit=8000 Partitions=big,all
NodeName=b CPUTot=32 Gres=gpu:2080:2,gpu:t4:2 RealMemory=1 Partitions=old,all
NodeName=c CPUTot=4 Gres=(null) RealMemory=4000 Partitions=cpu,big
"""  # noqa: E501


@pytest.mark.parametrize(
    ("config", "partition", "share"),
    [
        ("", "big", Share(12, 128000)),
        ("", "old", Share(8, None)),
        ("", "all", Share(8, None)),
        ("", "cpu", None),
        ("", "big MaxCPUsPerNode=64 MaxMemPerNode=UNLIMITED", Share(8, 128000)),
        ("", "big MaxMemPerNode=400000", Share(12, 50000)),
        ("", "big MaxMemPerCPU=1000", Share(12, 12000)),
        ("", "big JobDefaults=DefCpuPerGPU=4", Share(None, 128000)),
        ("JobDefaults             = DefMemPerGPU=9000", "big", Share(12, None)),
    ],
)
def test_a_gpus_share_is_what_its_nodes_can_grant(config, partition, share):
    partitions = f"PartitionName=cpu Default=NO\nPartitionName={partition} Default=YES"
    assert share_of_a_gpu(config, partitions, NODES, []) == share
    assert share_of_a_gpu(config, partitions, NODES, partition.split()[:1]) == share


def test_a_size_in_the_users_variables_is_a_wish_too(monkeypatch):
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "9G")
    assert UserChoices.of(["--exclusive=user"]) == UserChoices(cpus=False, memory=True, whole_nodes=False)


SITE = """
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
PartitionName=tuned Nodes=ALL DefCpuPerGPU=3 DefMemPerGPU=500
"""
# This stands in for a site whose submit filter forbids asking for memory.
SBATCH = """#!/bin/sh
case "$*" in *--mem*--account=strict*) echo "Memory may not be asked for" >&2; exit 1 ;; esac
exec /usr/bin/sbatch "$@"
"""


@pytest.mark.slurm
def test_a_job_and_its_agents_get_their_gpus_share_of_a_real_node(tmp_path_factory, otptorch):
    cases = {
        "half": (Slurm(gpus=1, srun_options=["--export=ALL,SEEN=1"]), 2, "4000M"),
        "typed": (Slurm(options=["--gres=gpu:2"]), 4, "8000M"),
        "chosen": (Slurm(gpus=1, cpus=1, memory="300M"), 1, "300M"),
        "whole": (Slurm(gpus=1, options=["--exclusive"]), 4, "8000M"),
        "tuned": (Slurm(gpus=1, partition="tuned"), 3, "500M"),
        "strict": (Slurm(gpus=1, account="strict"), 1, "100M"),
        "no-gpu": (Slurm(gpus=0, procs=2), 2, "200M"),
    }
    (otptorch.folder / "sbatch").write_text(SBATCH)
    (otptorch.folder / "sbatch").chmod(0o700)
    show = 'echo "seen=$SEEN" >"$0"; scontrol show step "$SLURM_JOB_ID.$SLURM_STEP_ID" >>"$0"'
    holders = [
        otp.Supervisor(
            name,
            [otp.Command("show", ["sh", "-c", show, name], restart="transient", significant=True)],
            on=on,
            auto_shutdown="any_significant",
            restart="transient",
            significant=True,
        )
        for name, (on, _, _) in cases.items()
    ]
    env = {"FAKE_GPUS": "1", "EXTRA_CONF": SITE}
    with Testbed("slurm", tmp_path_factory.mktemp("slurm"), 5, env) as bed:
        prefix = [*bed.prefix, "env", f"PATH={otptorch.folder}:/usr/bin"]
        spec = otp.Supervisor("root", holders, auto_shutdown="all_significant")
        assert "asking without: Memory may not be asked for" in otptorch(spec, prefix=prefix).wait()
    for name, (_, cpus, memory) in cases.items():
        step = (otptorch.folder / name).read_text()
        assert re.search(rf"TRES=cpu={cpus},.*mem={memory}\b", step), f"{name}: {step}"
    assert "seen=1" in (otptorch.folder / "half").read_text()
