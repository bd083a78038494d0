package main

import (
	"cmp"
	"runtime/debug"
)

// release is set by hack/release. `go install` records a version by itself.
var release string

func ownVersion() string {
	if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "(devel)" {
		return cmp.Or(release, build.Main.Version)
	}
	return cmp.Or(release, "devel")
}
