#!/bin/sh
# With cgroup v2, BuildKit creates the cgroups of its steps under the cgroup root that it sees. A privileged pod sees
# the node's root, so its steps would escape the pod's limits. Give the daemon its own cgroup namespace.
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
