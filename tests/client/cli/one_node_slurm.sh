#!/bin/sh
# Runs a command beside a throwaway one-node Slurm cluster on loopback:
#
#     tests/client/cli/one_node_slurm.sh srun -n 2 hostname
#
# Needs Debian's slurmctld, slurmd, slurm-client and munge (all in slurm-wlm), and root.
set -eu

# Slurm listens at the address of the host's name, so give it a host called localhost.
if [ "$(hostname)" != localhost ]; then
    exec unshare --uts sh -c 'hostname localhost && exec "$@"' sh "$0" "$@"
fi

folder=$(mktemp -d)
daemons=""
stop() {
    status=$?
    [ "$status" = 0 ] || tail -n 20 "$folder"/*.log >&2
    # Newest first: Slurm's daemons hang if munged goes before them.
    for pid in $daemons; do
        { kill "$pid" && wait "$pid"; } 2>/dev/null || true
    done
    rm -rf "$folder"
}
trap stop EXIT
trap 'exit 1' INT TERM

until_true() {
    deadline=$(($(date +%s) + 45))
    until "$@" >/dev/null 2>&1; do
        [ "$(date +%s)" -lt "$deadline" ] || { echo "gave up waiting for: $*" >&2; exit 1; }
        sleep 0.1
    done
}
no_job_is_left() { [ -z "$(squeue --noheader)" ] && node_is_idle; }
node_is_idle() { [ "$(sinfo --noheader --format=%t)" = idle ]; }

ports=$(python3 -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(s.getsockname()[1] for s in sockets))')

chmod 755 "$folder"
mungekey --create --keyfile "$folder/munge.key"
munged --foreground --socket "$folder/munge.socket" --key-file "$folder/munge.key" \
    --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed" 2>"$folder/munged.log" &
daemons="$!"
until_true munge --no-input --socket "$folder/munge.socket"

export SLURM_CONF="$folder/slurm.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=pgcomm-test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=${ports% *}
SlurmdPort=${ports#* }
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=node Default=YES State=UP
CONF
mkdir "$folder/state" "$folder/spool"
slurmctld -D >"$folder/slurmctld.log" 2>&1 &
daemons="$! $daemons"
slurmd -D -N node >"$folder/slurmd.log" 2>&1 &
daemons="$! $daemons"
until_true node_is_idle

status=0
"$@" || status=$?

# A step that cannot report its end to the daemons keeps trying long after they are gone.
scancel --partition all
until_true no_job_is_left
exit "$status"
