package integration

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/containerd/stargz-snapshotter/estargz/zstdchunked"
	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// listTree prints digests of the image's file metadata and contents, as a step sees them.
const listTree = `RUN find /bin /base /etc/group /odd -exec stat -c '%N %F %a %u:%g %Y' {} + | sort | sha256sum | sed 's/^/tree /' && ` +
	`find /bin /odd /base/data -type f | sort | xargs cat | sha256sum | sed 's/^/data /'`

// pushVariedImage pushes a base image with entries that other tools treat specially: holes, links and deletions.
func (s *scene) pushVariedImage() {
	// podman finds no chunk boundary in this kind of text, so the last part is a single chunk.
	sparse := slices.Concat(harness.Content(6, 100_000), make([]byte, 6<<20), harness.Content(7, 5<<20))
	hardLink := harness.Symlink("odd/hard", "odd/small")
	hardLink.Typeflag, hardLink.Mode = '1', 0o600
	owned := harness.File("odd/owned", 0o4755, []byte("owned"))
	owned.Uid, owned.Gid = 12, 34
	require.NoError(s, s.registry.PushImage("varied", ocispec.ImageConfig{Env: []string{"PATH=/bin"}}, must(harness.BusyboxLayer())(s.T),
		harness.Tar(harness.Dir("base", 0o755), harness.File("base/data", 0o644, baseData), harness.File("base/deleted", 0o644, []byte("x")),
			harness.File("base/unread", 0o644, harness.Content(2, 24<<20))),
		harness.Tar(harness.Dir("base", 0o755), harness.File("base/.wh.deleted", 0o644, nil), harness.Dir("odd", 0o750), harness.File("odd/sparse", 0o644, sparse),
			harness.File("odd/empty", 0o644, nil), harness.File("odd/small", 0o600, []byte("small")), hardLink, owned, harness.Symlink("odd/link", "small"))))
}

// requireLazyCopy checks that varied:tag, mounted lazily, has the same files as the original image under stock.
func (s *scene) requireLazyCopy(tag, format string) {
	t := s.T
	for _, layer := range reported[inspection](t, "inspect", s.ref("varied:"+tag)).Layers {
		require.True(t, layer.Lazy, layer.Reason)
		require.Equal(t, format, layer.Format)
	}
	require.Equal(t, 3, strings.Count(printed(t, "verify", s.ref("varied:"+tag)), "its index agrees"))
	answers := func(build harness.Build) (lines []string) {
		for line := range strings.Lines(build.Progress) {
			if fields := strings.Fields(line); len(fields) == 5 && fields[4] == "-" {
				lines = append(lines, fields[2]+fields[3])
			}
		}
		require.Len(t, lines, 2, build.Progress)
		return lines
	}
	want := answers(must(s.stock().Build("FROM " + s.ref("varied") + "\n" + listTree))(t))
	for _, options := range []harness.DaemonOptions{{}, {Program: harness.Buildkitd, Snapshotter: true}} {
		daemon := start(t, options)
		s.link.TakeTraffic()
		build := s.buildAndStop(daemon, "FROM "+s.ref("varied:"+tag)+"\n"+listTree)
		require.Equal(t, want, answers(build))
		require.False(t, build.Extracted(), build.Progress)
		require.Less(t, s.link.TakeTraffic().BytesDown, int64(10<<20), "base/unread alone has 12 MB")
	}
}

func TestSkopeosLayersAreLazy(t *testing.T) {
	s := newScene(t)
	s.pushVariedImage()
	_, stderr, status := finish(t, exec.Command(tool(t, "skopeo"), "--insecure-policy", "--tmpdir", t.TempDir(), "copy", "--src-tls-verify=false", "--dest-tls-verify=false",
		"--dest-compress-format=zstd:chunked", "--dest-force-compress-format", "docker://"+s.ref("varied"), "docker://"+s.ref("varied:skopeo")))
	require.Zero(t, status, stderr)
	s.requireLazyCopy("skopeo", "zstd:chunked (podman)")
}

func TestStocksEStargzIsLazy(t *testing.T) {
	s := newScene(t)
	s.pushVariedImage()
	const forced = "compression=estargz,force-compression=true,oci-mediatypes=true"
	must(s.stock().Build("FROM "+s.ref("varied"), "--output", "type=image,push=true,name="+s.ref("varied:estargz")+","+forced))(t)
	s.requireLazyCopy("estargz", "eStargz")

	stamp := s.fill(s.stock(), forced)
	requireLazyHit(t, s.build(s.ours(), printStamp, s.cacheFlags("compression=estargz,oci-mediatypes=true")...), stamp)
	require.Less(t, s.link.TakeTraffic().BytesDown, int64(3<<20))
}

func TestPodmanPullsOurLayersPartially(t *testing.T) {
	s := newScene(t)
	s.pushVariedImage()
	convert(t, s.ref("varied"), s.ref("varied:converted"))
	must(s.ours().Build("FROM "+s.ref("varied")+"\nRUN mkdir /copy && cp /base/unread /copy && echo new > /copy/new",
		"--output", "type=image,push=true,name="+s.ref("varied:built")+",compression=zstd:chunked"))(t)
	dir := tempDir(t)
	pull := func(tag, files string) string {
		s.link.TakeTraffic()
		output, err := podman(t, dir, `pull "$1"; cd "$("$0" image mount "$1")"; sha256sum $2`, s.ref("varied:"+tag), files)
		require.NoError(t, err, output)
		for _, request := range s.link.TakeTraffic().Requests {
			for _, layer := range must(s.registry.Manifest("varied", tag))(t).Layers {
				require.False(t, strings.HasSuffix(request.URI, layer.Digest.String()) && request.Range == "", "podman fell back to a whole download:\n%s", output)
			}
		}
		require.Contains(t, output, "Retrieved partial blob")
		return output
	}
	require.Contains(t, pull("converted", "base/data"), digest.FromBytes(baseData).Encoded())
	require.Contains(t, pull("built", "copy/unread"), digest.FromBytes(harness.Content(2, 24<<20)).Encoded())

	// podman refuses a descriptor that has both annotation dialects, which is why we never write both.
	both := must(s.registry.Manifest("varied", "converted"))(t).Manifest
	both.Layers[0].Annotations[tocAnnotation] = both.Layers[0].Annotations["io.github.lazylayer.toc-digest"]
	require.NoError(t, s.registry.PutManifest("varied", "both", both))
	output, err := podman(t, tempDir(t), `pull "$1"`, s.ref("varied:both"))
	require.Error(t, err)
	require.Contains(t, output, "both zstd:chunked and eStargz TOC found")
}

// stargzWriter is the compression of `ctr-remote image convert --zstdchunked`.
type stargzWriter struct {
	*zstdchunked.Compressor
	*zstdchunked.Decompressor
}

func TestStargzSnapshottersLayersAreLazy(t *testing.T) {
	s := newScene(t)
	s.pushVariedImage()
	image := must(s.registry.Manifest("varied", "latest"))(t).Manifest
	config := decode[ocispec.Image](t, must(os.ReadFile(s.registry.BlobPath(image.Config.Digest)))(t))
	for i, layer := range image.Layers {
		annotations := map[string]string{}
		blob := must(estargz.Build(io.NewSectionReader(bytes.NewReader(must(os.ReadFile(s.registry.BlobPath(layer.Digest)))(t)), 0, layer.Size),
			estargz.WithCompression(stargzWriter{&zstdchunked.Compressor{CompressionLevel: zstd.SpeedDefault, Metadata: annotations}, &zstdchunked.Decompressor{}})))(t)
		image.Layers[i] = must(s.registry.PutBlob("varied", ocispec.MediaTypeImageLayerZstd, must(io.ReadAll(blob))(t)))(t)
		require.NoError(t, blob.Close())
		annotations[tocAnnotation] = blob.TOCDigest().String()
		image.Layers[i].Annotations, config.RootFS.DiffIDs[i] = annotations, blob.DiffID()
	}
	image.Config = must(s.registry.PutBlob("varied", ocispec.MediaTypeImageConfig, must(json.Marshal(config))(t)))(t)
	require.NoError(t, s.registry.PutManifest("varied", "stargz", image))
	s.requireLazyCopy("stargz", "zstd:chunked (stargz)")
}

// Stock BuildKit has stargz-snapshotter built in.
func TestStargzSnapshotterMountsOurImagesAndGetsHitsFromOurCaches(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	stargz := harness.DaemonOptions{
		Program: harness.Buildkitd, Config: "[worker.oci]\nsnapshotter = 'stargz'\n[worker.oci.stargzSnapshotter]\nno_background_fetch = true\nnoprefetch = true",
	}
	require.True(t, s.buildAndStop(start(t, stargz), s.dockerfile(printStamp), s.importFlags()...).Printed(stamp))

	// Make the image from a cache in which several files share a zstd frame.
	s.buildAndStop(s.ours(), s.dockerfile(""), append(s.importFlags(), pushTo(s.ref("app"), chunked, "force-compression=true", "zstd-chunked-annotations=stargz")...)...)
	s.link.TakeTraffic()
	build := must(start(t, stargz).Build("FROM " + s.ref("app") + "\nRUN sha256sum /base/data\n" + printStamp))(t)
	requireLazyHit(t, build, stamp)
	require.True(t, build.Printed(digest.FromBytes(baseData).Encoded()+"  /base/data"), build.Progress)
	require.Less(t, s.link.TakeTraffic().BytesDown, int64(4<<20))
}
