package compat

import (
	"runtime/debug"

	"github.com/moby/buildkit/util/apicaps"
	"github.com/moby/buildkit/util/stack"
	"github.com/moby/buildkit/version"
)

// BuildKitVersion is the release that is linked in.
func BuildKitVersion() string {
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, module := range build.Deps {
			if module.Path == version.Package {
				return module.Version
			}
		}
	}
	return version.Version
}

// AdoptBuildKitVersion sets the BuildKit version that clients see. BuildKit's own release builds set it with the
// linker.
func AdoptBuildKitVersion() {
	version.Version, apicaps.ExportedProduct = BuildKitVersion(), "buildkit"
	stack.SetVersionInfo(version.Version, version.Revision)
}
