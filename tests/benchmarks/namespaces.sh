#!/bin/bash
# Runs a command on two ranks in two new network namespaces, joined by a veth pair, over TCP.
# It needs root, and leaves the host's own network alone.
set -eu
[ "${INSIDE_NAMESPACE-}" ] || INSIDE_NAMESPACE=1 exec unshare --net bash "$0" "$@"

unshare --net sleep infinity &
holder=$!
trap 'kill $holder' EXIT
while [ "/proc/$holder/ns/net" -ef "/proc/$$/ns/net" ]; do sleep 0.1; done
# Each rank gets its own /sys, where the transport looks for interfaces.
with_sys=(unshare --mount sh -c 'mount -t sysfs sysfs /sys && exec "$@"' sh)
there=(nsenter "--net=/proc/$holder/ns/net")

ip link add wire type veth peer name wire netns $holder
ip -batch - <<<$'link set lo up\naddr add 192.0.2.1/24 dev wire\nlink set wire up'
"${there[@]}" ip -batch - <<<$'link set lo up\naddr add 192.0.2.2/24 dev wire\nlink set wire up'

is_up() { "$@" ip link show wire | grep -q "state UP"; }
until is_up && is_up "${there[@]}"; do sleep 0.1; done

export MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ucx UCX_TLS=tcp,self UCX_NET_DEVICES=wire
mpiexec -n 1 "${with_sys[@]}" "$@" : -n 1 "${there[@]}" "${with_sys[@]}" "$@"
ip -statistics link show wire
