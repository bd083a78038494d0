#!/bin/sh
# With cgroup v2, BuildKit arranges the cgroups of its steps under the root that it sees. A privileged
# pod sees the node's, where its steps would escape the pod's limits. So it gets a root of its own.
if [ -e /sys/fs/cgroup/cgroup.controllers ] && ! grep -qx 0::/ /proc/self/cgroup; then
	# shellcheck disable=SC2016 # the inner shell expands it
	with_own_root='umount /sys/fs/cgroup && mount -t cgroup2 cgroup2 /sys/fs/cgroup && exec "$@"'
	if /usr/bin/unshare --cgroup --mount sh -c "$with_own_root" sh true; then
		exec /usr/bin/unshare --cgroup --mount sh -c "$with_own_root" sh buildkitd "$@"
	fi
	echo "the daemon has no cgroup namespace, so the container's limits do not cover its steps" >&2
	unset BUILDKIT_SETUP_CGROUPV2_ROOT
fi
exec buildkitd "$@"
