package snapshot

import (
	"errors"
	"fmt"

	"github.com/containerd/containerd/v2/plugins/snapshots/overlay"
	"github.com/containerd/containerd/v2/plugins/snapshots/overlay/overlayutils"
	"github.com/moby/sys/userns"
	"golang.org/x/sys/unix"

	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// Supported returns the reason why layers cannot be lazy under stateDir, or nil. stateDir must already be known to
// support overlayfs. This is only a quick check; the FUSE server's own probe later tests a real tree.
func Supported(stateDir string) error {
	if err := SupportsOverlays(stateDir); err != nil {
		return err
	}
	if err := mountclient.Probe(stateDir); err != nil {
		return fmt.Errorf("FUSE is not available: %w", err)
	}
	return nil
}

// SupportsOverlays is the part of Supported that is about overlayfs.
func SupportsOverlays(stateDir string) error {
	switch {
	case !userns.RunningInUserNS():
		return nil
	case overlayutils.IsPathOnTmpfs(stateDir): // containerd's check rejects tmpfs on every kernel
		return checkUserXattrs(stateDir)
	}
	if ok, err := overlayutils.NeedsUserXAttr(stateDir); !ok {
		return errors.Join(errors.New("rootless overlayfs lacks the userxattr option of Linux 5.11"), err)
	}
	return nil
}

func checkUserXattrs(tmpfsDir string) error {
	file, err := scratch.File(tmpfsDir)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := unix.Fsetxattr(int(file.Fd()), "user.lazylayer", []byte("y"), 0); err != nil {
		const reason = "the state directory is on a tmpfs without user xattrs, which rootless overlayfs needs and Linux 6.6 added"
		return fmt.Errorf("%s: %w", reason, err)
	}
	return nil
}

// mountOptions adds userxattr on a tmpfs that supports it, because containerd leaves it out there. Without this
// option, overlayfs would not see which directories of a layer are opaque.
func mountOptions(stateDir string) overlay.Opt {
	if userns.RunningInUserNS() && overlayutils.IsPathOnTmpfs(stateDir) && checkUserXattrs(stateDir) == nil {
		return overlay.WithMountOptions([]string{"userxattr"})
	}
	return overlay.WithMountOptions(nil)
}
