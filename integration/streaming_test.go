package integration

import (
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestStocksCachesAreStreamedAndFetchedOnce(t *testing.T) {
	t.Parallel()
	for _, compression := range []string{"gzip", "zstd", "uncompressed"} {
		t.Run(compression, func(t *testing.T) {
			s := newScene(t)
			attributes := "compression=" + compression
			stamp := s.fill(s.stock(), attributes+",force-compression=true,oci-mediatypes=true")
			layers, daemon := s.cacheLayers(), s.ours()
			build := s.build(daemon, "RUN sha256sum /base/data\n"+printStamp, s.cacheFlags(attributes)...)
			requireLazyHit(t, build, stamp)
			require.True(t, build.Printed(digest.FromBytes(baseData).Encoded()+"  /base/data"), build.Progress)
			require.Contains(t, build.Progress, "streaming "+layers[0].Digest.String())
			require.Equal(t, 4, lazyMounts(t, daemon))
			requireNoFileNamed(t, daemon.StateDir, "busybox", "unread", "big", "stamp")
			require.Less(t, s.link.TakeTraffic().BytesDown, sizeOf(layers)+100_000)
			require.Subset(t, indexesOf(s.cacheLayers()), indexesOf(layers))
		})
	}
}

func sizeOf(layers []ocispec.Descriptor) (total int64) {
	for _, layer := range layers {
		total += layer.Size
	}
	return total
}

func TestAllLayersOfAChainStreamAtOnce(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.stock(), "compression=zstd")
	var downloading sync.WaitGroup
	downloading.Add(len(s.cacheLayers()))
	front := s.front(func(r *http.Request) {
		if strings.HasPrefix(r.Header.Get("Range"), "bytes=0-") {
			downloading.Done()
			downloading.Wait()
		}
	})
	daemon := s.ours()
	daemon.Patience = time.Minute
	requireLazyHit(t, s.build(daemon, printStamp, harness.ImportFlags(front+"/cache")...), stamp)
}

func TestLayersAboveAPlainOneStayLazy(t *testing.T) {
	s := newScene(t)
	large := harness.Tar(harness.File("small", 0o644, []byte("on top\n")), harness.File("large", 0o644, harness.Content(5, 16<<20)))
	require.NoError(t, s.registry.PushImage("mixed", ocispec.ImageConfig{}, must(harness.BusyboxLayer())(t), large))
	convert(t, s.ref("mixed"), s.ref("mixed:lazy"))
	mixed := must(s.registry.Manifest("mixed", "latest"))(t).Manifest
	mixed.Layers[1] = must(s.registry.Manifest("mixed", "lazy"))(t).Layers[1]
	require.NoError(t, s.registry.PutManifest("mixed", "latest", mixed))
	s.link.TakeTraffic()
	requireLazyHit(t, must(s.ours().Build("FROM "+s.ref("mixed")+"\nRUN cat /small"))(t), "on top")
	require.Less(t, s.link.TakeTraffic().BytesDown, mixed.Layers[0].Size+200_000)
}

func TestStreamedLayersOutliveARestartAndTheirTars(t *testing.T) {
	s := newScene(t)
	options := harness.DaemonOptions{Dir: tempDir(t)}
	daemon := start(t, options)
	stamp := stampOf(t, s.build(daemon, ""))
	require.Less(t, s.link.TakeTraffic().BytesDown, sizeOf(must(s.registry.Manifest("base", "latest"))(t).Layers)+100_000)
	for name, damage := range map[string]func(path string) error{
		"kept":    func(string) error { return nil },
		"deleted": os.Remove,
		"damaged": func(path string) error {
			flipByteOf(t, path, 2000)
			return nil
		},
	} {
		require.NoError(t, daemon.Stop())
		for _, path := range tarsOf(t, daemon, 2) {
			require.NoError(t, damage(path))
		}
		daemon = start(t, options)
		build := s.build(daemon, "RUN echo "+name+" && sha256sum /base/data\n"+printStamp)
		requireLazyHit(t, build, stamp)
		require.True(t, build.Printed(digest.FromBytes(baseData).Encoded()+"  /base/data"), build.Progress)
		require.Less(t, s.link.TakeTraffic().BytesDown, int64(100_000), "the blobs are in the daemon's store")
	}
}

func TestStreamedLayerIsVerifiedBeforeUse(t *testing.T) {
	s := newScene(t)
	s.fill(s.stock(), "compression=uncompressed")
	layer := s.bigLayer().Digest
	s.flipByte(layer, 12_000_000)
	daemon := s.ours()
	build, err := daemon.Build(s.dockerfile("RUN echo the step ran"), s.importFlags()...)
	requireFailure(t, build, err, layer.String())
	require.False(t, build.Printed("the step ran"))
	s.flipByte(layer, 12_000_000)
	requireLazyHit(t, s.build(s.ours(), "RUN echo the step ran", s.importFlags()...), "the step ran")

	require.NoError(t, os.Remove(s.registry.BlobPath(layer)))
	build = s.build(s.ours(), printStamp, s.importFlags()...)
	require.Regexp(t, "the cache cannot be used for this step: layer "+layer.String()+": .*404", build.Progress)
}

func TestPushMountsStreamedLayersFromTheirRepository(t *testing.T) {
	s := newScene(t)
	must(s.ours().Build("FROM "+s.ref("base")+"\nRUN touch /new", "--output", "type=image,push=true,name="+s.ref("app")))(t)
	require.Less(t, s.link.TakeTraffic().BytesUp, int64(100_000))
	require.Equal(t, must(s.registry.Manifest("base", "latest"))(t).Layers, must(s.registry.Manifest("app", "latest"))(t).Layers[:2])
}

// BuildKit exposes only the contents of a Windows layer's Files directory.
func TestWindowsLayersAreLeftToBuildKit(t *testing.T) {
	s := newScene(t)
	require.NoError(t, s.registry.PushImage("windows", ocispec.ImageConfig{}, harness.Tar(harness.Dir("Files", 0o755), harness.File("Files/note", 0o644, []byte("x")))))
	manifest := must(s.registry.Manifest("windows", "latest"))(t).Manifest
	config := strings.Replace(string(must(os.ReadFile(s.registry.BlobPath(manifest.Config.Digest)))(t)), "linux", "windows", 1)
	manifest.Config = must(s.registry.PutBlob("windows", ocispec.MediaTypeImageConfig, []byte(config)))(t)
	require.NoError(t, s.registry.PutManifest("windows", "latest", manifest))
	build := must(s.ours().Build("FROM --platform=windows " + s.ref("windows") + " AS windows\nFROM scratch\nCOPY --from=windows /note /"))(t)
	require.Contains(t, build.Progress, "it belongs to a Windows image")
}

// The export reads the streamed tars instead of their blobs, and one layer can have several tars.
func TestExportNeverConvertsADamagedTar(t *testing.T) {
	s := newScene(t)
	tars := [][]byte{must(harness.BusyboxLayer())(t), harness.Tar(harness.File("twice", 0o644, baseData))}
	tars = append(tars, tars[1])
	require.NoError(t, s.registry.PushImage("repeated", ocispec.ImageConfig{}, tars...))
	options, from := harness.DaemonOptions{Dir: tempDir(t)}, "FROM "+s.ref("repeated")+"\nRUN true"
	daemon := start(t, options)
	must(daemon.Build(from))(t)
	require.NoError(t, daemon.Stop())
	for i, path := range tarsOf(t, daemon, 3) {
		flipByteOf(t, path, int64(2000+i)) // two of the paths are the same file
	}
	must(start(t, options).Build(from+" && true", s.cacheFlags(chunked)...))(t)
	var exported []digest.Digest
	for _, layer := range s.cacheLayers() {
		exported = append(exported, unzstd(t, s.registry.BlobPath(layer.Digest)))
	}
	require.Subset(t, exported, []digest.Digest{digest.FromBytes(tars[0]), digest.FromBytes(tars[1])})
	slices.Sort(exported)
	require.Len(t, slices.Compact(exported), 3, "the two tars, and the step's")
}

func tarsOf(t *testing.T, daemon *harness.Daemon, want int) []string {
	t.Helper()
	tars := must(filepath.Glob(filepath.Join(daemon.StateDir, "lazylayer-v1/runc-stargz/snapshots/snapshots/*/layer.tar")))(t)
	require.Len(t, tars, want)
	return tars
}
