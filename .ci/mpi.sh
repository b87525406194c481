# shellcheck shell=bash
# Source this to have MPICH, and the libclang that the `mpi` crate builds with.

if ! dpkg -s mpich libmpich-dev libclang-dev iproute2 >/dev/null 2>&1; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends \
        mpich libmpich-dev libclang-dev iproute2 >/dev/null
fi
# Ranks talk through shared memory alone.
export UCX_TLS=self,sm
