package snapshot

import (
	"errors"
	"fmt"

	"github.com/containerd/containerd/v2/plugins/snapshots/overlay/overlayutils"
	"github.com/moby/sys/userns"

	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
)

// Supported says why layers cannot be lazy under a state directory that is
// known to support overlayfs.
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
	if userns.RunningInUserNS() {
		if ok, err := overlayutils.NeedsUserXAttr(stateDir); !ok {
			return errors.Join(errors.New("rootless overlayfs lacks the userxattr option of Linux 5.11"), err)
		}
	}
	return nil
}
