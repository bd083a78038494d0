package integration

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// whileMounted mounts a source in a user namespace and runs a script in the mount.
// It then stops lazylayerd with a signal, and checks that the mount is gone.
const whileMounted = `
"$0" mount $1 "$2" 2> "$2.log" & server=$!
until grep -q mounted "$2.log"; do kill -0 $server || { cat "$2.log" >&2; exit 1; }; sleep 0.02; done
(cd "$2" && eval "$3") || cat "$2.log"
kill -TERM $server; wait $server
! grep -F " $2 " /proc/self/mountinfo`

func inMount(t *testing.T, source, script string, namespace ...string) string {
	t.Helper()
	dir := tempDir(t)
	must(harness.Output(host.Command("mkdir", dir+"/mnt")))(t)
	return must(harness.Output(host.Command(append(namespace, "sh", "-ec", whileMounted, must(host.Path(harness.Lazylayerd))(t), source, dir+"/mnt", script)...)))(t)
}

func convert(t *testing.T, arguments ...string) digest.Digest {
	t.Helper()
	return reported[struct{ Digest digest.Digest }](t, "convert", arguments...).Digest
}

func TestConvertAndMountALayerFile(t *testing.T) {
	t.Parallel()
	dir := tempDir(t)
	archive := harness.Tar(harness.File("etc/motd", 0o644, []byte("hello\n")), harness.File("data", 0o644, baseData))
	require.NoError(t, os.WriteFile(dir+"/plain.tar", archive, 0o644))
	require.NoError(t, os.WriteFile(dir+"/gzip.tgz", harness.Gzip(archive), 0o644))
	must(harness.Output(exec.Command("zstd", dir+"/plain.tar", "-o", dir+"/zstd.zst")))(t)

	blob := convert(t, dir+"/plain.tar", dir+"/out")
	for _, source := range []string{"gzip.tgz", "zstd.zst", "out"} {
		require.Equal(t, blob, convert(t, dir+"/"+source, dir+"/out"), source)
	}
	require.Equal(t, blob, digest.FromBytes(must(os.ReadFile(dir+"/out"))(t)))
	require.Equal(t, digest.FromBytes(archive), unzstd(t, dir+"/out"))

	want := "hello\n" + digest.FromBytes(baseData).Encoded() + "  data\n"
	require.Equal(t, want, inMount(t, dir+"/out", "cat etc/motd; sha256sum data", "rootlesskit"))
	require.Equal(t, want, inMount(t, dir+"/out", "cat etc/motd; sha256sum data"), "as an ordinary user")
}

func TestConvertAndMountAnImage(t *testing.T) {
	s := newScene(t)
	result := convert(t, s.ref("base"), s.ref("lazy:1"))
	converted := must(s.registry.Manifest("lazy", "1"))(t)
	require.Equal(t, converted, must(s.registry.Manifest("lazy", result.String()))(t))
	require.Equal(t, must(s.registry.Manifest("base", "latest"))(t).Config, converted.Config)
	s.requireChunked(converted.Layers, s.diffIDsOf(converted)...)

	s.link.TakeTraffic()
	require.Equal(t, result, convert(t, s.ref("lazy:1"), s.ref("lazy:2")))
	require.Equal(t, "root:x:0:\nx", inMount(t, s.ref("lazy:2"), "cat etc/group base/deleted", "rootlesskit"))
	require.Less(t, s.link.TakeTraffic().BytesDown, int64(100<<10))

	s.flipByte(converted.Layers[1].Digest, 5000)
	require.Regexp(t, fmt.Sprintf(`layer %s: file "base/data": .* corrupt`, converted.Layers[1].Digest), inMount(t, s.ref("lazy:1"), "cat base/data", "rootlesskit"))
}

func TestConvertAndMountACache(t *testing.T) {
	t.Parallel()
	for _, form := range []string{"image-manifest=true", "image-manifest=false"} {
		t.Run(form, func(t *testing.T) {
			s := newScene(t)
			stamp := s.fill(s.stock(), "compression=gzip,"+form)
			convert(t, s.ref("cache"), s.ref("cache"))
			requireLazyHit(t, s.build(s.ours(), printStamp, s.importFlags()...), stamp)
			require.Equal(t, stamp+"\ndata\nunread\n", inMount(t, s.ref("cache"), `echo stamp $(cat stamp); ls base`, "rootlesskit"))
		})
	}
}

func TestConvertBetweenRegistriesAndLayouts(t *testing.T) {
	s := newScene(t)
	dir := t.TempDir()
	stamp := stampOf(t, s.build(s.stock(), "", localFlags(dir+"/cache", "compression=gzip")...))
	result := convert(t, "oci:"+dir+"/cache", s.ref("cache"))
	require.Equal(t, result, convert(t, s.ref("cache"), "oci:"+dir+"/./copy")) // users type paths such as ./copy
	require.Equal(t, result, convert(t, "oci:"+dir+"/copy", "oci:"+dir+"/copy:second"))
	require.Equal(t, result, convert(t, "oci:"+dir+"/cache", "oci:"+dir+"/cache"))
	for _, cache := range []string{"type=registry,ref=" + s.ref("cache"), "type=local,src=" + dir + "/cache", "type=local,tag=second,src=" + dir + "/copy"} {
		daemon := s.ours()
		requireLazyHit(t, s.build(daemon, printStamp, "--import-cache", cache), stamp)
		require.Equal(t, "lazy lazy lazy lazy", waysOf(statusOf(t, daemon)))
	}
	require.True(t, s.build(s.stock(), printStamp, "--import-cache", "type=local,src="+dir+"/copy").Printed(stamp))
	requireRefusal(t, 1, `no such tag, only ["latest" "second"]`, "convert", "oci:"+dir+"/copy:third", s.ref("x"))
}

func TestConvertAnIndexWithAttestations(t *testing.T) {
	s := newScene(t)
	must(s.stock().Build("FROM scratch\nARG TARGETARCH\nCOPY <<END /arch\n$TARGETARCH\nEND\n", "--opt", "platform=linux/amd64,linux/arm64",
		"--opt", "attest:provenance=mode=min", "--output", "type=image,push=true,name="+s.ref("multi")))(t)
	convert(t, s.ref("multi"), s.ref("lazy"))
	before, after := must(s.registry.Manifest("multi", "latest"))(t).Manifests, must(s.registry.Manifest("lazy", "latest"))(t).Manifests
	require.Len(t, after, 4)
	for i, arch := range []string{"amd64", "arm64"} {
		require.Equal(t, before[i].Platform, after[i].Platform)
		image := must(s.registry.Manifest("lazy", after[i].Digest.String()))(t)
		require.Equal(t, must(s.registry.Manifest("multi", before[i].Digest.String()))(t).Config.Digest, image.Config.Digest)
		s.requireChunked(image.Layers, s.diffIDsOf(image)...)
		require.Equal(t, after[i].Digest.String(), after[2+i].Annotations["vnd.docker.reference.digest"])
		require.Equal(t, arch+"\n", printed(t, "cat", "--platform", "linux/"+arch, s.ref("lazy"), "arch"))
	}
	require.Len(t, reported[inspection](t, "inspect", s.ref("lazy")).Layers, 2)
	requireRefusal(t, 1, "linux/s390x", "ls", "--platform", "linux/s390x", s.ref("lazy"))
}

func TestConvertWorksInParallelAndOnlyOnce(t *testing.T) {
	s := newScene(t)
	layers := must(s.registry.Manifest("base", "latest"))(t).Layers
	var downloading sync.WaitGroup
	downloading.Add(len(layers))
	front := s.front(func(r *http.Request) {
		if slices.Contains(digestsOf(layers), digest.Digest(filepath.Base(r.URL.Path))) {
			downloading.Done()
			downloading.Wait()
		}
	})
	result := convert(t, front+"/base", s.ref("lazy"))
	s.link.TakeTraffic()
	require.Equal(t, result, convert(t, s.ref("base"), s.ref("lazy")))
	traffic := s.link.TakeTraffic()
	require.Less(t, traffic.BytesDown+traffic.BytesUp, int64(100_000))
}

func TestFailedConversionLeavesTheTagAndTheLayoutAlone(t *testing.T) {
	s := newScene(t)
	s.pushVariedImage()
	layout := t.TempDir()
	convert(t, s.ref("base"), s.ref("lazy"))
	convert(t, s.ref("base"), "oci:"+layout)
	state := func() []string {
		manifest := must(s.registry.Manifest("lazy", "latest"))(t)
		return append(must(filepath.Glob(layout+"/*/*/*"))(t), string(must(os.ReadFile(layout+"/index.json"))(t)), manifest.Config.Digest.String())
	}
	before := state()
	large := must(s.registry.Manifest("varied", "latest"))(t).Layers[1]
	s.flipByte(large.Digest, large.Size-1)
	for _, dest := range []string{s.ref("lazy"), "oci:" + layout} {
		requireRefusal(t, 1, large.Digest.String(), "convert", s.ref("varied"), dest)
	}
	require.Equal(t, before, state())
}

func TestToolsRefuseBadInputAndLeaveNothing(t *testing.T) {
	s := newScene(t)
	dir, out := t.TempDir(), t.TempDir()
	layer := harness.Gzip(harness.Tar(harness.File("data", 0o644, baseData)))
	for name, content := range map[string][]byte{"text": []byte(strings.Repeat("no tar\n", 200)), "empty": nil, "layer": layer, "cut": layer[:len(layer)/2]} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), content, 0o644))
	}
	closed := must(harness.FreeAddress())(t)
	damaged := must(s.registry.Manifest("base", "latest"))(t).Layers[1].Digest
	s.flipByte(damaged, 4) // byte 4 is in gzip's timestamp, which only the digest protects

	for want, arguments := range map[string][]string{
		"text: it is not a layer":            {"convert", dir + "/text", out + "/x"},
		"empty: it is not a layer":           {"convert", dir + "/empty", out + "/x"},
		"unexpected EOF":                     {"convert", dir + "/cut", out + "/x"},
		"missing.tar: no such file":          {"convert", "missing.tar", out + "/x"},
		"is a directory":                     {"convert", dir, out + "/x"},
		"cannot write":                       {"convert", dir + "/layer", out + "/no/x"},
		"converts only to another":           {"convert", dir + "/layer", s.ref("x:1")},
		"no such repository or tag":          {"convert", s.ref("base:nothing"), s.ref("x")},
		"connection refused":                 {"convert", closed + "/x", s.ref("x")},
		"nor a registry reference":           {"convert", s.ref("UPPER"), s.ref("x")},
		damaged.String() + ": ":              {"convert", s.ref("base"), s.ref("x")},
		"converts only to a registry":        {"convert", s.ref("base"), out + "/x"},
		"conversion changes":                 {"convert", s.ref("base"), s.ref("x@" + damaged.String())},
		damaged.String():                     {"convert", s.ref("base"), "oci:" + out + "/layout"},
		"is not an OCI layout":               {"convert", "oci:" + dir, s.ref("x")},
		"mount point":                        {"mount", dir + "/layer", out + "/no"},
		`\x1b[2J: no such file or directory`: {"mount", "./\x1b[2J", out},
	} {
		requireRefusal(t, 1, want, arguments...)
	}
	for want, source := range map[string]string{
		"it is not a layer": dir + "/text", "no such file": dir + "/missing", "no such repository or tag": s.ref("base:nothing"),
		"nor a registry reference": s.ref("UPPER"), "connection refused": closed + "/x", "is not an OCI layout": "oci:" + dir,
	} {
		for _, arguments := range [][]string{{"mount", source, out}, {"ls", source}, {"cat", source, "data"}, {"inspect", source}, {"verify", source}} {
			requireRefusal(t, 1, want, arguments...)
		}
	}
	requireRefusal(t, 2, "takes SOURCE DEST", "convert", dir+"/layer")
	requireRefusal(t, 2, "from 1 to 22", "convert", "--compression-level=0", dir+"/layer", out+"/x")
	require.Empty(t, must(os.ReadDir(out))(t))
	_, err := s.registry.Manifest("x", "latest")
	require.ErrorContains(t, err, "404")
}

func TestTwoBlobsOfOneTarArePushedOnce(t *testing.T) {
	s := newScene(t)
	archive := harness.Tar(harness.File("file", 0o644, harness.Content(1, 1<<20)))
	require.NoError(t, s.registry.PushImage("twice", ocispec.ImageConfig{}, archive, archive))
	manifest := must(s.registry.Manifest("twice", "latest"))(t).Manifest
	manifest.Layers[1] = must(s.registry.PutBlob("twice", ocispec.MediaTypeImageLayer, archive))(t)
	require.NoError(t, s.registry.PutManifest("twice", "latest", manifest))
	var uploads atomic.Int32
	front := s.front(func(r *http.Request) {
		if r.Method == http.MethodPost {
			uploads.Add(1)
			time.Sleep(300 * time.Millisecond) // give the other layer time to be converted too
		}
	})
	convert(t, s.ref("twice"), front+"/twice:lazy")
	require.EqualValues(t, 1, uploads.Load())
}
