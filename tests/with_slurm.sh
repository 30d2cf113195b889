#!/bin/bash
# Runs a command beside a real one-node Slurm, installing Debian's packages first if they are missing.
#
#     sudo tests/with_slurm.sh "$(command -v python)" -m pytest -m slurm
#
# It needs root. The daemons live in a network namespace that has only loopback, and end with the command.
# With --install in place of a command, it only installs the packages.
set -euo pipefail

if [ $# -eq 0 ] || [ "$(id -u)" -ne 0 ]; then
    echo "usage, as root: $0 COMMAND..." >&2
    exit 2
fi
export PATH="$PATH:/usr/sbin:/sbin"

install() (
    if hash slurmctld slurmd sbatch munged ip 2>/dev/null; then return; fi
    apt-get update -qq
    # Debian starts a daemon when it installs one. These must not listen on the machine's own network.
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
    fi
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        slurmctld slurmd slurm-client munge iproute2 >/dev/null
)

if [ "$1" != --inside ]; then
    install
    if [ "$1" = --install ]; then exit; fi
    exec unshare --net bash "$0" --inside "$@"
fi
shift

ip link set lo up
ip address add 127.0.0.2/8 dev lo # With 127.0.0.1 alone, getaddrinfo takes the machine to have no IPv4.

dir=$(mktemp -d /tmp/slurm.XXXXXX)
chmod 755 "$dir"
mkdir "$dir/state" "$dir/spool" "$dir/run"
export SLURM_CONF="$dir/slurm.conf"
sed "s|@HOST@|$(hostname -s)|g; s|@DIR@|$dir|g" "$(dirname "$0")/slurm.conf.in" >"$SLURM_CONF"

daemons=()
wait_for() {
    for _ in $(seq 300); do
        "$@" 2>/dev/null && return
        sleep 0.2
    done
    echo "Slurm never came to: $*" >&2
    tail -n 20 "$dir"/*.log >&2
    return 1
}
is_idle() { [ "$(sinfo --noheader --format=%T)" = idle ]; }
is_empty() { [ -z "$(squeue --noheader)" ]; }
stop() {
    if [ ${#daemons[@]} -eq 3 ] && scontrol ping >/dev/null; then
        scancel --partition=main || true
        wait_for is_empty || true
    fi
    kill "${daemons[@]}" 2>/dev/null || true
    wait
    rm -rf "$dir"
}
trap stop EXIT

(umask 077 && head -c 1024 /dev/urandom >"$dir/munge.key")
munged --foreground --key-file="$dir/munge.key" --socket="$dir/run/munge.sock" \
    --pid-file="$dir/run/munged.pid" --seed-file="$dir/munge.seed" >"$dir/munged.log" 2>&1 &
daemons+=($!)
wait_for test -S "$dir/run/munge.sock"
slurmctld -D -i >"$dir/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D >"$dir/slurmd.log" 2>&1 &
daemons+=($!)
wait_for is_idle

# The tests cancel and requeue jobs, so they run only where this says that the cluster is their own.
LAUNCHER_TEST_SLURM=1 "$@"
