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

// Supported says why layers cannot be lazy under a state directory that is known to
// support overlayfs. It is quick: the FUSE server's own probe later tries a real tree.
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
	case overlayutils.IsPathOnTmpfs(stateDir): // which containerd's check refuses on any kernel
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
		return fmt.Errorf("the state directory is on a tmpfs without user xattrs, which rootless overlayfs needs and Linux 6.6 added: %w", err)
	}
	return nil
}

// mountOptions adds userxattr on a tmpfs that can take it, where containerd leaves it out.
// Without it, overlayfs would not see which directories of a layer are opaque.
func mountOptions(stateDir string) overlay.Opt {
	if userns.RunningInUserNS() && overlayutils.IsPathOnTmpfs(stateDir) && checkUserXattrs(stateDir) == nil {
		return overlay.WithMountOptions([]string{"userxattr"})
	}
	return overlay.WithMountOptions(nil)
}
