// Package integration tests the built binary against real programs: runc, rootlesskit, Debian's
// registry, and stock buildkitd and buildctl.
//
// The tests run in parallel, so they measure requests and bytes, never elapsed time.
// A daemon that is idle for ten seconds starts to download its lazy layers, which distorts those counts.
package integration
