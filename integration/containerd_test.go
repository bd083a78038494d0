package integration

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/pkg/snapshotters"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const containerdConfig = `version = 2
root = "%[1]s/root"
state = "%[1]s/state"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
grpc.address = "%[1]s/sock"
[proxy_plugins.lazylayer]
type = "snapshot"
address = "%[1]s/snapshotter.sock"
`

// runtimeHost is a rootless containerd, with our snapshotter as a proxy plugin.
type runtimeHost struct {
	*testing.T
	*containerd.Client
	process *harness.Process
	dir     string
}

func startContainerd(t *testing.T, dir string, snapshotterFlags ...string) runtimeHost {
	require.NoError(t, os.WriteFile(dir+"/config.toml", fmt.Appendf(nil, containerdConfig, dir), 0o644))
	command := host.Command(slices.Concat(
		[]string{"rootlesskit", must(host.Path(harness.Lazylayerd))(t), "snapshotter", "--address", dir + "/snapshotter.sock", "--root", dir + "/snapshotter"},
		snapshotterFlags, []string{"--", "containerd", "--config", dir + "/config.toml"})...)
	command.Env = slices.Concat(command.Env, onlyLoopback, []string{"XDG_RUNTIME_DIR=" + dir})
	process := must(harness.StartProcess(command, func(*harness.Process) bool { return harness.SpeaksGRPC(dir + "/sock") }))(t)
	client := must(containerd.New(dir+"/sock", containerd.WithDefaultNamespace("test")))(t)
	t.Cleanup(func() {
		require.NoError(t, client.Close())
		require.NoError(t, process.Stop())
		if t.Failed() {
			t.Log(process.Log())
		}
	})
	return runtimeHost{t, client, process, dir}
}

// pull pulls an image, and labels its layers as containerd's CRI plugin does.
func (h runtimeHost) pull(ref, snapshotter string) (containerd.Image, error) {
	return h.Pull(h.Context(), ref, containerd.WithPullUnpack, containerd.WithPullSnapshotter(snapshotter),
		containerd.WithImageHandlerWrapper(snapshotters.AppendInfoHandlerWrapper(ref)))
}

// filesOf makes containerd mount an image and read every file, and returns a description of each file.
func (h runtimeHost) filesOf(name, snapshotter string) map[string]string {
	t := h.T
	lease := must(h.LeasesService().Create(h.Context(), leases.WithRandomID()))(t)
	ctx := leases.WithLease(context.WithoutCancel(h.Context()), lease.ID)
	top := identity.ChainID(must(must(h.GetImage(ctx, name))(t).RootFS(ctx))(t))
	empty := must(h.SnapshotService(snapshotter).View(ctx, lease.ID+"-empty", ""))(t)
	root := must(h.SnapshotService(snapshotter).View(ctx, lease.ID, top.String()))(t)
	layer := must(h.DiffService().Compare(ctx, empty, root, diff.WithMediaType(ocispec.MediaTypeImageLayer)))(t)
	blob := must(h.ContentStore().ReaderAt(ctx, layer))(t)
	defer blob.Close()
	files := map[string]string{}
	for archive := tar.NewReader(content.NewReader(blob)); ; {
		header, err := archive.Next()
		if err == io.EOF {
			return files
		}
		require.NoError(t, err)
		files[header.Name] = fmt.Sprintf("%c %o %s %s", header.Typeflag, header.Mode, header.Linkname, must(digest.FromReader(archive))(t))
	}
}

func TestPlainContainerdUnpacksOurLayers(t *testing.T) {
	s := newScene(t)
	for _, dialect := range []string{"podman", "stargz"} {
		name := s.ref("base:" + dialect)
		convert(t, "--annotations="+dialect, s.ref("base"), name)
		h := startContainerd(t, tempDir(t))
		must(h.pull(name, "overlayfs"))(t) // the pull verifies each diff ID
		require.Contains(t, h.filesOf(name, "overlayfs")["base/data"], digest.FromBytes(baseData))
	}
}

func TestProxyPluginOfContainerd(t *testing.T) {
	t.Parallel()
	for way, flags := range map[string][]string{"streamed": nil, "lazy": {"--trust-diff-ids"}} {
		t.Run(way, func(t *testing.T) {
			s := newScene(t)
			name := s.ref("base:lazy")
			convert(t, s.ref("base"), name)
			h := startContainerd(t, tempDir(t), flags...)
			s.link.TakeTraffic()
			must(h.pull(name, "lazylayer"))(t)
			require.Equal(t, way+" "+way, waysOf(reported[status](t, "status", "--addr", "unix://"+h.dir+"/snapshotter.sock")))
			require.Equal(t, way == "lazy", s.link.TakeTraffic().BytesDown < 2<<20)
			requireNoFileNamed(t, h.dir, "busybox", "unread")

			// After a restart, containerd does not tell the snapshotter again where to download the layers.
			require.NoError(t, h.process.Stop())
			require.NoError(t, os.RemoveAll(h.dir+"/snapshotter/snapshotter-v1/chunks-v1"))
			h = startContainerd(t, h.dir, flags...)
			files := h.filesOf(name, "lazylayer")
			require.Contains(t, files["base/data"], digest.FromBytes(baseData))
			must(h.pull(s.ref("base:latest"), "overlayfs"))(t)
			require.Equal(t, h.filesOf(s.ref("base:latest"), "overlayfs"), files)
		})
	}
}

func TestContainerdRefusesALyingImage(t *testing.T) {
	s := newScene(t)
	require.NoError(t, s.registry.PutManifest("other", "lying", s.lyingImage()))
	h := startContainerd(t, tempDir(t))
	_, err := h.pull(s.ref("other:lying"), "lazylayer")
	require.ErrorContains(t, err, "wrong diff id")
	must(h.pull(s.ref("base:latest"), "lazylayer"))(t)
	require.Contains(t, h.filesOf(s.ref("base:latest"), "lazylayer")["etc/group"], digest.FromString("root:x:0:\n"))
}
