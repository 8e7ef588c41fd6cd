# shellcheck shell=bash
# Sourced by `run` and `benchmark`: checks for an engine, builds the images and arranges to clean up.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

if ! command -v docker >/dev/null; then
    echo "Real Kafka runs in containers, and there is no \`docker\` here. Install Docker and run this again." >&2
    exit 1
fi
if ! answer=$(docker version --format '{{.Server.Version}}' 2>&1); then
    echo "Real Kafka runs in containers, and no Docker engine answers:" >&2
    echo "  ${answer//$'\n'/}" >&2
    echo "Start one, or point DOCKER_HOST at one on this machine, and run this again." >&2
    exit 1
fi
# testcontainers does not read Docker's contexts.
DOCKER_HOST=${DOCKER_HOST:-$(docker context inspect --format '{{.Endpoints.docker.Host}}')}
export DOCKER_HOST

docker/kafka/build

# Tests clean up after themselves, but not when they are interrupted.
TMPDIR=$(mktemp -d)
export TMPDIR
clean_up() {
    docker ps --all --quiet --filter "label=ferry.scratch=$TMPDIR/ferry-compat-$(id -u)" |
        xargs --no-run-if-empty docker rm --force >/dev/null
    # Forcing it also frees a broker that is stuck in a call to a test's disk.
    awk -v ours="$TMPDIR/ferry-disk-" 'index($2, ours) == 1 { print $2 }' /proc/mounts |
        xargs --no-run-if-empty umount --force --lazy --no-canonicalize || true
    rm -rf "$TMPDIR"
}
trap clean_up EXIT

# Waiting makes an error at every poll, and its backtrace would bury the logs.
export RUST_LIB_BACKTRACE=0
