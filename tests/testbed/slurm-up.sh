#!/usr/bin/env bash
# slurm-up.sh SCRATCH [NODES=4]: a private Slurm cluster. Needs root, and what .ci/clusters.sh installs.
# EXTRA_CONF is added to slurm.conf. With FAKE_GPUS=1, each node offers two harmless devices as GPUs.
#   Use it:           in.sh SCRATCH sbatch ...
#   Boot n2 again:    in.sh SCRATCH slurm-up.sh SCRATCH 2 node
#   Stop it:          down.sh SCRATCH
set -euo pipefail
here=$(dirname "$(realpath "$0")")
. "$here/lib.sh"
mkdir -p "$1"
scratch=$(realpath "$1")

configure() {
    cat >"$scratch/slurm.conf" <<END
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/munge
StateSaveLocation=$scratch/state
SlurmctldPidFile=/run/slurmctld.pid
SlurmctldLogFile=$scratch/slurmctld.log
SlurmdSpoolDir=$scratch/%n/spool
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdLogFile=$scratch/%n/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/filetxt
JobCompLoc=$scratch/jobcomp.txt
MpiDefault=none
MailProg=/bin/true
PropagateResourceLimits=NONE
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1,requeue_delay=1
SlurmctldParameters=preempt_send_user_signal
ReturnToService=2
SlurmdTimeout=10
KillWait=3
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=n[1-$1] CPUs=4 RealMemory=8000 ${FAKE_GPUS:+Gres=gpu:2}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=5
PartitionName=urgent Nodes=ALL PriorityTier=10 PreemptMode=OFF
${FAKE_GPUS:+GresTypes=gpu}
${EXTRA_CONF:-}
END
    [ -z "${FAKE_GPUS:-}" ] || printf 'Name=gpu File=%s\n' /dev/null /dev/zero >"$scratch/gres.conf"
}

start_munge() {
    mkdir -p /run/munge
    (umask 077 && head -c 128 /dev/urandom >"$scratch/munge.key")
    munged --force --key-file="$scratch/munge.key" --socket=/run/munge/munge.socket.2 --pid-file=/run/munge/pid \
        --log-file="$scratch/munged.log" --seed-file="$scratch/munge.seed" 2>"$scratch/munged.err"
}

start_node() {
    local folder=$scratch/n$1
    node_box "$scratch" "$1"
    mkdir -p "$folder/tmp"
    enter "$folder/pid" mount --bind "$folder/tmp" /var/tmp # The node's own disk.
    enter "$folder/pid" setsid -f slurmd -D -N "n$1" </dev/null >>"$folder/out" 2>&1
}

all_idle() { [ "$(sinfo -h -p main -N -o %T | grep -cx idle)" = "$1" ]; }

start_head() {
    head_setup "$scratch" "$1"
    rm -rf "$scratch/state" "$scratch"/n[0-9]*/pid
    mkdir "$scratch/state"
    start_munge
    configure "$1"
    daemon "$scratch/slurmctld.out" slurmctld -D -c
    for i in $(seq "$1"); do start_node "$i"; done
    until_ok 60 all_idle "$1"
}

case ${3:-} in
"")
    ! box_alive "$scratch/box.pid" || die "a cluster is already up in $scratch"
    mkdir -p "$scratch/home"
    printf '%s\n' PATH=/usr/sbin:/usr/bin:/sbin:/bin "SLURM_CONF=$scratch/slurm.conf" >"$scratch/env"
    box "$scratch/box.pid"
    exec "$here/in.sh" "$scratch" env "EXTRA_CONF=${EXTRA_CONF:-}" "FAKE_GPUS=${FAKE_GPUS:-}" \
        "$here/slurm-up.sh" "$scratch" "${2:-4}" head
    ;;
head) start_head "$2" ;;
node) start_node "$2" ;;
*) die "usage: slurm-up.sh SCRATCH [NODES]" ;;
esac
