package integration

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const readBig = "RUN wc -c < /app/big && cat /app/big | wc -c\n"

func localFlags(dir, attributes string) []string {
	return []string{"--import-cache", "type=local,src=" + dir, "--export-cache", "type=local,mode=max,dest=" + dir + "," + attributes}
}

func statusOf(t *testing.T, daemon *harness.Daemon) status {
	t.Helper()
	return reported[status](t, "status", "--root", daemon.StateDir)
}

func TestLocalCacheIsLazy(t *testing.T) {
	s := newScene(t)
	dir := t.TempDir()
	stamp := stampOf(t, s.build(s.ours(), "", localFlags(dir, chunked)...))
	require.Contains(t, printed(t, "verify", "oci:"+dir), "its index agrees")
	for round := range 2 {
		daemon := s.ours()
		requireLazyHit(t, s.build(daemon, changedStep(round), "--import-cache", "type=local,keep-layers=false,src="+dir, "--export-cache", "type=local,mode=max,dest="+dir+","+chunked), stamp)
		report := statusOf(t, daemon)
		require.Equal(t, "lazy lazy lazy lazy", waysOf(report))
		require.Less(t, report.Total.Bytes, int64(2<<20))
	}
	require.True(t, s.build(s.stock(), printStamp, localFlags(dir, usersFlags)...).Printed(stamp))
	requireLazyHit(t, s.build(s.ours(), "RUN true\n"+printStamp, localFlags(dir, chunked)...), stamp)
}

func TestLocalCacheIsReadWithFewCalls(t *testing.T) {
	t.Parallel()
	for attributes, most := range map[string]int64{chunked: 30, usersFlags: 8} {
		t.Run(attributes, func(t *testing.T) {
			s := newScene(t)
			// The path of t.TempDir contains the test's name, and the comma in that name would end the attribute.
			dir := tempDir(t)
			s.build(s.ours(), "", localFlags(dir, attributes)...)
			daemon := s.ours()
			requireLazyHit(t, s.build(daemon, readBig, "--import-cache", "type=local,src="+dir), "24000000")
			total := statusOf(t, daemon).Total
			require.Greater(t, total.Bytes, int64(24_000_000))
			require.LessOrEqual(t, total.Requests, most)
		})
	}
}

func TestBuildsGoOnAfterALocalCachesClientHasGone(t *testing.T) {
	s := newScene(t)
	dir := t.TempDir()
	s.build(s.ours(), "", localFlags(dir+"/first", chunked)...)
	daemon := s.ours()
	stamp := stampOf(t, s.build(daemon, printStamp, "--import-cache", "type=local,src="+dir+"/first"))

	require.NoError(t, os.Rename(dir+"/first", dir+"/moved"))
	build := s.build(daemon, readBig+printStamp, "--import-cache", "type=local,src="+dir+"/moved")
	requireLazyHit(t, build, stamp)
	require.True(t, build.Printed("24000000"), "another client supplies what the first was never asked for")

	require.NoError(t, os.RemoveAll(dir+"/moved"))
	build = s.build(daemon, "RUN sha256sum /base/unread\n"+printStamp)
	require.True(t, build.Printed(digest.FromBytes(harness.Content(2, 8<<20)).Encoded()+"  /base/unread"), build.Progress)
}

var seaweedfs = startedOnce(func(dir string) (*harness.S3, error) {
	weed, err := host.Tool("weed")
	if err != nil {
		return nil, err
	}
	return harness.StartS3(weed, dir)
})

// bucket is one test's prefix in the server's bucket.
type bucket struct {
	*harness.S3
	prefix, attributes string
}

func (s *scene) startBucket() bucket {
	tool(s.T, "weed")
	server := must(seaweedfs())(s.T)
	return bucket{S3: server, prefix: rand.Text() + "/"}.at(must(s.link.Relay(server.Address))(s.T))
}

// at returns the same bucket, reached through another address.
func (b bucket) at(address string) bucket {
	b.attributes = fmt.Sprintf("type=s3,region=test,use_path_style=true,prefix=%s,endpoint_url=http://%s,bucket=%s,access_key_id=%s,secret_access_key=%s",
		b.prefix, address, harness.S3Bucket, harness.S3KeyID, harness.S3Secret)
	return b
}

// urlOf returns where an object can be read and written without credentials.
func (b bucket) urlOf(key string) string { return b.Files + b.prefix + key }

func (b bucket) flags(attributes string) []string {
	return []string{"--import-cache", b.attributes, "--export-cache", b.attributes + ",mode=max," + attributes}
}

func TestS3CacheIsLazy(t *testing.T) {
	s := newScene(t)
	b := s.startBucket()
	stamp := stampOf(t, s.build(s.ours(), "", b.flags(chunked)...))
	requireLazy := func(rest string) {
		t.Helper()
		s.link.TakeTraffic()
		daemon := start(t, harness.DaemonOptions{Flags: []string{"--debug"}})
		requireLazyHit(t, s.buildAndStop(daemon, s.dockerfile(rest+` && echo "stamp $(cat /stamp)"`), b.flags(chunked)...), stamp)
		traffic := s.link.TakeTraffic()
		require.Less(t, traffic.BytesDown, int64(2<<20))
		require.Less(t, traffic.BytesUp, int64(100_000))
		require.NotContains(t, daemon.Log(), harness.S3Secret)
	}
	requireLazy("RUN echo first")
	requireLazy("RUN echo second")
	requireLazyHit(t, s.buildAndStop(s.ours(), s.dockerfile(readBig), "--import-cache", b.attributes), "24000000")
	require.True(t, s.build(s.stock(), printStamp, b.flags(usersFlags)...).Printed(stamp))
	requireLazy("RUN echo after stock")

	s.buildAndStop(s.stock(), s.dockerfile(""), b.flags(usersFlags)...) // its manifest has no indexes
	request := must(http.NewRequest(http.MethodPut, b.urlOf("manifests/buildkit.lazylayer-v1"), strings.NewReader("no JSON")))(t)
	require.NoError(t, must(http.DefaultClient.Do(request))(t).Body.Close()) //nolint:bodyclose // right here
	daemon := s.ours()
	requireLazyHit(t, s.build(daemon, printStamp, "--import-cache", b.attributes), stamp)
	require.Equal(t, "streamed streamed streamed streamed", waysOf(statusOf(t, daemon)))
}

func TestInlineCacheIsLazy(t *testing.T) {
	s := newScene(t)
	flags := append(harness.ImportFlags(s.ref("app")), "--export-cache", "type=inline,"+chunked, "--output", "type=image,push=true,name="+s.ref("app"))
	stamp := stampOf(t, s.build(s.ours(), "", flags...))
	for round := range 2 {
		image := must(s.registry.Manifest("app", "latest"))(t)
		s.requireChunked(image.Layers, s.diffIDsOf(image)...)
		s.link.TakeTraffic()
		requireLazyHit(t, s.buildAndStop(s.ours(), s.dockerfile(changedStep(round)), flags...), stamp)
		traffic := s.link.TakeTraffic()
		require.Less(t, traffic.BytesDown+traffic.BytesUp, int64(2<<20))
	}
	require.True(t, s.build(s.stock(), printStamp, harness.ImportFlags(s.ref("app"))...).Printed(stamp))
}

func TestImageAndOCIOutputs(t *testing.T) {
	s := newScene(t)
	dir, daemon := t.TempDir(), s.ours()
	stamp := stampOf(t, s.build(daemon, "",
		"--output", "type=image,push=true,name="+s.ref("app:podman")+","+chunked,
		"--output", "type=image,push=true,name="+s.ref("app:stargz")+",zstd-chunked-annotations=stargz,"+chunked,
		"--output", "type=oci,tar=false,dest="+dir+"/layout,"+chunked))
	for tag, annotation := range map[string]string{"podman": podmanAnnotation, "stargz": tocAnnotation} {
		image := must(s.registry.Manifest("app", tag))(t)
		s.requireChunked(image.Layers, s.diffIDsOf(image)...)
		require.Contains(t, image.Layers[2].Annotations, annotation)
		s.link.TakeTraffic()
		requireLazyHit(t, s.buildAndStop(s.ours(), "FROM "+s.ref("app:"+tag)+"\n"+printStamp), stamp)
		require.Less(t, s.link.TakeTraffic().BytesDown, int64(2<<20))
	}
	require.Equal(t, 4, strings.Count(printed(t, "verify", "oci:"+dir+"/layout"), "its index agrees"))
	layout := decode[ocispec.Index](t, must(os.ReadFile(filepath.Join(dir, "layout/index.json")))(t))
	written := decode[ocispec.Manifest](t, must(os.ReadFile(filepath.Join(dir, "layout/blobs/sha256", layout.Manifests[0].Digest.Encoded())))(t))
	require.Equal(t, must(s.registry.Manifest("app", "podman"))(t).Layers, written.Layers)

	for _, wrong := range []string{"oci-mediatypes=false", "rewrite-timestamp=true", "zstd-chunked-annotations=both", "force-compression=false"} {
		_, err := daemon.Build("FROM scratch", "--output", "type=image,name=x,compression=zstd:chunked,"+wrong)
		key, _, _ := strings.Cut(wrong, "=")
		require.ErrorContains(t, err, key)
	}
}
