// Package integration tests the built binary against real programs: runc,
// rootlesskit, Debian's registry, and unmodified buildkitd and buildctl.
//
// Tests run in parallel, so they count requests and bytes, and never time. A daemon that
// is left idle for ten seconds downloads its lazy layers, which spoils such a count.
package integration
