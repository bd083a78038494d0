package daemon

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

// adoptBuildKitVersion tells clients. BuildKit's own release builds set this with the linker.
func adoptBuildKitVersion() {
	version.Version, apicaps.ExportedProduct = BuildKitVersion(), "buildkit"
	stack.SetVersionInfo(version.Version, version.Revision)
}
