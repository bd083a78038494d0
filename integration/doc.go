// Package integration tests the built binary against real programs: runc,
// rootlesskit, Debian's registry, and unmodified buildkitd and buildctl.
package integration
