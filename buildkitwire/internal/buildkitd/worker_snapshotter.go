package buildkitd

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/core/snapshots/proxy"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/containerd/v2/plugins/snapshots/native"
	"github.com/containerd/containerd/v2/plugins/snapshots/overlay"
	"github.com/containerd/containerd/v2/plugins/snapshots/overlay/overlayutils"
	fuseoverlayfs "github.com/containerd/fuse-overlayfs-snapshotter/v2"
	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/moby/buildkit/worker/runc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
)

// stargzName is the name of stock's own lazy snapshotter, which lazylayerd does not include.
const stargzName = "stargz"

var snapshotterNames = []string{"", "auto", "overlayfs", "fuse-overlayfs", "native"}

var (
	overlayfsSnapshotter = runc.SnapshotterFactory{Name: "overlayfs", New: func(root string) (snapshots.Snapshotter, error) {
		return overlay.NewSnapshotter(root, overlay.AsynchronousRemove)
	}}
	fuseSnapshotter = runc.SnapshotterFactory{Name: "fuse-overlayfs", New: func(root string) (snapshots.Snapshotter, error) {
		return fuseoverlayfs.NewSnapshotter(root)
	}}
	nativeSnapshotter = runc.SnapshotterFactory{Name: "native", New: native.NewSnapshotter}
)

// Snapshotter returns the snapshotter that stock buildkitd would use.
// If that is not a working overlayfs snapshotter, notOverlayfs gives the reason.
func Snapshotter(cfg *config.Config) (factory runc.SnapshotterFactory, notOverlayfs error) {
	oci := cfg.Workers.OCI
	switch {
	case oci.ProxySnapshotterPath != "":
		return proxySnapshotter(oci), errors.New("a proxy snapshotter is configured")
	case oci.Snapshotter == nativeSnapshotter.Name:
		return nativeSnapshotter, errors.New("the native snapshotter is configured")
	case oci.Snapshotter == fuseSnapshotter.Name:
		return fuseSnapshotter, errors.New("the fuse-overlayfs snapshotter is configured")
	}
	if err := overlayutils.Supported(cfg.Root); err != nil {
		notOverlayfs = fmt.Errorf("overlayfs does not work in %s: %w", cfg.Root, err)
		switch {
		case oci.Snapshotter == overlayfsSnapshotter.Name:
			return overlayfsSnapshotter, notOverlayfs
		case fuseoverlayfs.Supported(cfg.Root) == nil:
			return fuseSnapshotter, notOverlayfs
		default:
			return nativeSnapshotter, notOverlayfs
		}
	}
	return overlayfsSnapshotter, nil
}

func proxySnapshotter(oci config.OCIConfig) runc.SnapshotterFactory {
	name := cmp.Or(oci.Snapshotter, "auto")
	return runc.SnapshotterFactory{Name: name, New: func(string) (snapshots.Snapshotter, error) {
		if _, err := os.Stat(oci.ProxySnapshotterPath); errors.Is(err, os.ErrNotExist) {
			return nil, fmt.Errorf("the proxy snapshotter's socket (a path, without unix://): %w", err)
		}
		reconnect := backoff.DefaultConfig
		reconnect.MaxDelay = 3 * time.Second
		connection, err := grpc.NewClient("unix:"+oci.ProxySnapshotterPath,
			grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 20 * time.Second}),
			grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(defaults.DefaultMaxRecvMsgSize)))
		if err != nil {
			return nil, err
		}
		return proxy.NewSnapshotter(snapshotsapi.NewSnapshotsClient(connection), name), nil
	}}
}
