package lazyworker

// overlayfs syncs each file that it copies up, and the whole filesystem when it is unmounted. A volatile overlay does
// neither. The journal makes that safe.

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/kernelversion"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

var hasVolatile = sync.OnceValue(func() bool {
	has, _ := kernelversion.GreaterEqualThan(kernelversion.KernelVersion{Kernel: 5, Major: 10})
	return has
})

// asVolatile adds the volatile option to a writable overlay, if the kernel has that option.
func asVolatile(mounts []mount.Mount) []mount.Mount {
	at := slices.IndexFunc(mounts[0].Options, func(option string) bool { return strings.HasPrefix(option, "workdir=") })
	if at < 0 || !hasVolatile() {
		return mounts
	}
	_ = os.RemoveAll(VolatileMarker(snapshot.UpperDir(mounts[0]))) // on failure, the mount reports it
	mounts = slices.Clone(mounts)
	mounts[0].Options = slices.Clone(mounts[0].Options)
	mounts[0].Options[at] += compat.VolatileAfterWorkDir
	return mounts
}

// VolatileMarker is what the kernel leaves after a volatile overlay on upper. It refuses to mount upper again while
// the marker exists.
func VolatileMarker(upper string) string {
	return filepath.Join(filepath.Dir(upper), "work/work/incompat")
}
