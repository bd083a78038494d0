package conformance

import (
	"context"
	"errors"
	"os/exec"
	"path/filepath"
	"testing"

	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/core/snapshots/proxy"
	"github.com/containerd/containerd/v2/core/snapshots/testsuite"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestMain(m *testing.M) { harness.MainWithMounts(m.Run, harness.Lazylayerd) }

func TestContainerdsSuite(t *testing.T) {
	// The name tells the suite which filesystem's behavior to expect.
	testsuite.SnapshotterSuite(t, "overlayfs", func(_ context.Context, root string) (snapshots.Snapshotter, func() error, error) {
		socket := filepath.Join(filepath.Dir(root), "sock")
		server, err := harness.StartProcess(exec.Command("lazylayerd", "snapshotter", "--address", socket, "--root", root),
			func(*harness.Process) bool { return harness.SpeaksGRPC(socket) })
		if err != nil {
			return nil, nil, err
		}
		connection, err := grpc.NewClient("unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
		if err != nil {
			return nil, nil, errors.Join(err, server.Stop())
		}
		stop := func() error { return errors.Join(connection.Close(), server.Stop()) }
		return proxy.NewSnapshotter(snapshotsapi.NewSnapshotsClient(connection), "lazylayer"), stop, nil
	})
}
