# shellcheck shell=bash disable=SC2034
# What the scripts here share.
set -euo pipefail

repo=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
target=${CARGO_TARGET_DIR:-$repo/target}
# `debug` or `release`.
build=${VRAMSHARE_BUILD:-debug}
programs=$target/$build
images=$programs/images
export VRAMSHARE_TOOLS=${VRAMSHARE_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/vramshare}
tools=$VRAMSHARE_TOOLS
# On the test node.
driver_root=/run/nvidia/driver
export VRAMSHARE_SYSROOT=$tools/old-glibc/x86_64-conda-linux-gnu/sysroot
export PATH=$programs:$tools/containerd/bin:$tools/debian/bin:$tools/kubernetes/bin:$tools/debian-crun/bin:$tools/monitoring/bin:$tools/lint/bin:$tools/python/bin:$PATH

fail() {
  echo "$(basename "$0"): $*" >&2
  exit 1
}

# need PROGRAM HOW-TO-GET-IT
need() {
  command -v "$1" >/dev/null || fail "$1 is missing; $2"
}

# Waits up to 90 seconds for a command to succeed.
retry() {
  local deadline=$((SECONDS + 90))
  until "$@" &>/dev/null; do
    ((SECONDS < deadline)) || fail "timed out waiting for: $*; the logs are under $target/cluster"
    sleep 0.2
  done
}

# Replaces this process with the command, run as root.
exec_as_root() {
  [ "$(id -u)" != 0 ] || exec "$@"
  need sudo "install it or run as root"
  exec sudo -E env "PATH=$PATH" "HOME=$HOME" "$@"
}
