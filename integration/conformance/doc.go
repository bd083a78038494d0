// Package conformance runs containerd's snapshotter test suite against the built
// binary, across its socket. The suite mounts, so it needs a namespace of its own.
package conformance
