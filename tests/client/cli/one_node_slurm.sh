#!/bin/sh
# Runs a command beside a throwaway one-node Slurm cluster on loopback:
#
#     tests/client/cli/one_node_slurm.sh srun -n 2 hostname
#
# Needs Debian's slurmctld, slurmd, slurm-client and munge (all in slurm-wlm), and root.
set -eu

folder=$(mktemp -d)
daemons=""
stop() {
    status=$?
    [ "$status" = 0 ] || tail -n 20 "$folder"/*.log >&2
    # shellcheck disable=SC2086
    kill $daemons 2>/dev/null || true
    wait
    rm -rf "$folder"
}
trap stop EXIT
trap 'exit 1' INT TERM

until_true() {
    tries=300
    until "$@" >/dev/null 2>&1; do
        tries=$((tries - 1))
        [ "$tries" -gt 0 ] || { echo "gave up waiting for: $*" >&2; exit 1; }
        sleep 0.1
    done
}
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
SlurmctldHost=$(hostname -s)(127.0.0.1)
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
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=node Default=YES State=UP
CONF
mkdir "$folder/state" "$folder/spool"
slurmctld -D >"$folder/slurmctld.log" 2>&1 &
daemons="$daemons $!"
slurmd -D -N node >"$folder/slurmd.log" 2>&1 &
daemons="$daemons $!"
until_true node_is_idle

"$@"
