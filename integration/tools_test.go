package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// whileMounted runs a script in the mount, in a user namespace, and then ends
// lazylayerd with a signal and checks that the mount has gone.
const whileMounted = `
"$0" mount "$1" "$2" 2> "$2.log" & server=$!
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
	stdout, stderr, status := lazylayerd(t, append([]string{"convert", "--json"}, arguments...)...)
	require.Zero(t, status, stderr)
	var result struct{ Digest digest.Digest }
	require.NoError(t, json.Unmarshal([]byte(stdout), &result))
	return result.Digest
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
	var config ocispec.Image
	require.NoError(t, json.Unmarshal(must(os.ReadFile(s.registry.BlobPath(converted.Config.Digest)))(t), &config))
	s.requireChunked(converted.Layers, config.RootFS.DiffIDs...)

	s.link.TakeTraffic()
	require.Equal(t, result, convert(t, s.ref("lazy:1"), s.ref("lazy:2")))
	require.Equal(t, "root:x:0:\nx", inMount(t, s.ref("lazy:2"), "cat etc/group base/deleted", "rootlesskit"))
	require.Less(t, s.link.TakeTraffic().BytesDown, int64(100<<10))

	s.flipByte(converted.Layers[1].Digest, 5000)
	require.Regexp(t, fmt.Sprintf(`layer %s: file "base/data": .* corrupt`, converted.Layers[1].Digest), inMount(t, s.ref("lazy:1"), "cat base/data", "rootlesskit"))
}

func TestConvertAndMountACache(t *testing.T) {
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

func TestToolsRefuseBadInputAndLeaveNothing(t *testing.T) {
	s := newScene(t)
	dir, out := t.TempDir(), t.TempDir()
	layer := harness.Gzip(harness.Tar(harness.File("data", 0o644, baseData)))
	for name, content := range map[string][]byte{"text": []byte(strings.Repeat("no tar\n", 200)), "empty": nil, "layer": layer, "cut": layer[:len(layer)/2]} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), content, 0o644))
	}
	closed := must(harness.FreeAddress())(t)
	damaged := must(s.registry.Manifest("base", "latest"))(t).Layers[1].Digest
	s.flipByte(damaged, 4) // gzip's own time stamp, which only the digest covers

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
		"if it is a layer, run `lazylayerd":  {"mount", dir + "/layer", out},
		"has no zstd:chunked index":          {"mount", s.ref("base"), out},
		"mount point":                        {"mount", dir + "/layer", out + "/no"},
		`\x1b[2J: no such file or directory`: {"mount", "./\x1b[2J", out},
	} {
		requireRefusal(t, 1, want, arguments...)
	}
	requireRefusal(t, 2, "takes SOURCE DEST", "convert", dir+"/layer")
	requireRefusal(t, 2, "from 1 to 22", "convert", "--compression-level=0", dir+"/layer", out+"/x")
	require.Empty(t, must(os.ReadDir(out))(t))
	_, err := s.registry.Manifest("x", "latest")
	require.ErrorContains(t, err, "404")
}
