package integration

import (
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

type inspection struct {
	Layers []struct {
		Number, Parent                 int
		Digest, DiffID                 digest.Digest
		Platform, Format, Reason       string
		Lazy, LazyRootless, LazyAsRoot bool
	}
}

type listing struct {
	Files []struct {
		Name, Type, Mode, Target string
		Size                     int64
	}
}

func namesIn(t *testing.T, arguments ...string) string {
	t.Helper()
	var names []string
	for _, file := range reported[listing](t, "ls", arguments...).Files {
		names = append(names, file.Name)
	}
	return strings.Join(names, " ")
}

func TestCatFetchesOnlyIndexesAndTheFilesChunks(t *testing.T) {
	s := newScene(t)
	s.pushVariedImage()
	image := s.ref("varied:lazy")
	convert(t, s.ref("varied"), image)
	layers := must(s.registry.Manifest("varied", "lazy"))(t).Layers
	s.link.TakeTraffic()
	require.Equal(t, "small", printed(t, "cat", image, "/odd/link"))
	traffic, ranges := s.link.TakeTraffic(), 0
	require.Less(t, traffic.BytesDown, int64(40_000))
	for _, request := range traffic.Requests {
		for _, layer := range layers {
			if strings.HasSuffix(request.URI, layer.Digest.String()) {
				ranges++
			}
		}
	}
	require.Equal(t, len(layers)+1, ranges)

	root := t.TempDir()
	for _, most := range []int64{650_000, 40_000} {
		require.Equal(t, digest.FromBytes(baseData), digest.FromString(printed(t, "cat", "--root", root, image, "base/data")))
		require.Less(t, s.link.TakeTraffic().BytesDown, most)
	}
	requireRefusal(t, 1, "no such file", "cat", image, "base/deleted")
	requireRefusal(t, 1, "is a directory", "cat", image, "base")
	s.flipByte(layers[1].Digest, 500_000)
	requireRefusal(t, 1, "corrupt", "cat", image, "base/data")
}

func TestChainsAndLayersAreChosen(t *testing.T) {
	s := newScene(t)
	cache := s.ref("cache")
	s.build(s.ours(), "FROM "+s.ref("base")+"\nRUN --mount=from=cached,target=/m touch /branch", s.cacheFlags(chunked)...)
	layers := reported[inspection](t, "inspect", cache).Layers
	require.Len(t, layers, 5)
	require.Subset(t, strings.Fields(namesIn(t, cache)), []string{"app", "bin", "stamp"})
	var branch string
	for _, layer := range layers {
		if strings.Contains(namesIn(t, "--layer", strconv.Itoa(layer.Number), cache), "branch") {
			branch = layer.Digest.Encoded()[:12]
		}
	}
	require.Equal(t, "data unread", namesIn(t, cache, "/base"))
	require.Equal(t, "data deleted unread", namesIn(t, "--chain", branch, cache, "/base"))
	require.Equal(t, "base\nbranch\n", inMount(t, "--chain "+branch+" "+cache, "ls | grep -E 'app|base|branch'"))
	require.Equal(t, "branch\n", inMount(t, "--layer "+branch+" "+cache, "ls | grep -E 'app|base|branch'"))
	requireRefusal(t, 1, "there is no layer 9", "ls", "--layer=9", cache)
	requireRefusal(t, 2, "exclude each other", "ls", "--layer=1", "--chain=1", cache)
}

func TestNamesFromLayersStayText(t *testing.T) {
	t.Parallel()
	path := t.TempDir() + "/layer.tar"
	require.NoError(t, os.WriteFile(path, harness.Tar(harness.File("a\x1b[2J\n\u009b", 0o4755, []byte("abc")), harness.Symlink("b", "\x07")), 0o644))
	require.Equal(t, `file     4755  0:0  3  2023-11-14 22:13:20  a\x1b[2J\n\u009b`+"\n"+`symlink  0777  0:0  0  2023-11-14 22:13:20  b -> \a`+"\n", printed(t, "ls", path))
	require.Contains(t, printed(t, "ls", "--json", path), `"a\u001b[2J\n\u009b"`)
}

func TestInspectSaysWhyALayerCannotBeLazy(t *testing.T) {
	s := newScene(t)
	file := harness.Tar(harness.File("file", 0o644, []byte("x")))
	require.NoError(t, s.registry.PushImage("odd", ocispec.ImageConfig{}, file, undoingLayer, file))
	reasons := func(source string) (all []string) {
		for _, layer := range reported[inspection](t, "inspect", source).Layers {
			require.Equal(t, layer.Reason == "", layer.Lazy)
			all = append(all, layer.Format+": "+layer.Reason)
		}
		return all
	}
	require.Contains(t, reasons(s.ref("odd"))[0], "gzip: it has no index")
	convert(t, s.ref("odd"), s.ref("odd"))
	found := reasons(s.ref("odd"))
	require.Equal(t, "zstd:chunked: ", found[0])
	require.Contains(t, found[1], `"undone": it removes something`)
	require.Equal(t, "zstd:chunked: ", found[2])
	require.Regexp(t, `\n2 +1 .* no: .*it removes something`, printed(t, "inspect", s.ref("odd")))

	foreign := must(s.registry.Manifest("odd", "latest"))(t).Manifest
	foreign.Layers[0].URLs = []string{"http://" + s.address + "/elsewhere"}
	require.NoError(t, s.registry.PutManifest("odd", "foreign", foreign))
	require.Contains(t, reasons(s.ref("odd:foreign"))[2], "layer 1, below it, is encrypted, or kept outside the registry")

	first := foreign.Layers[0]
	s.flipByte(first.Digest, first.Size-170)
	require.Contains(t, reasons(s.ref("odd"))[0], "corrupt")
}

func TestVerifyFindsEachKindOfDamage(t *testing.T) {
	s := newScene(t)
	convert(t, s.ref("base"), s.ref("base:lazy"))
	require.Equal(t, 2, strings.Count(printed(t, "verify", s.ref("base")), "ok, without an index"))
	require.Equal(t, 2, strings.Count(printed(t, "verify", s.ref("base:lazy")), "ok, and its index agrees"))
	layer := must(s.registry.Manifest("base", "lazy"))(t).Layers[1]
	for _, offset := range []int64{20, layer.Size / 2, layer.Size - 3000, layer.Size - 200, layer.Size - 20} {
		s.flipByte(layer.Digest, offset)
		requireRefusal(t, 1, "layer "+layer.Digest.String(), "verify", s.ref("base:lazy"))
		s.flipByte(layer.Digest, offset)
	}
	require.NoError(t, s.registry.PutManifest("other", "lying", s.lyingImage()))
	requireRefusal(t, 1, "but it is listed as", "verify", s.ref("other:lying"))
}

func TestToolsTakeCredentialsFromAHelper(t *testing.T) {
	s := newScene(t)
	private := startPrivateRegistry(t)
	as := func(secret string, arguments ...string) (stdout, stderr string, status int) {
		command := exec.Command(must(host.Path(harness.Lazylayerd))(t), arguments...)
		command.Env = dockerConfig(t, private, secret)
		return finish(t, command)
	}
	image := private + "/app"
	for _, arguments := range [][]string{{"convert", s.ref("base"), image}, {"cat", image, "etc/group"}, {"inspect", image}, {"verify", image}} {
		requireRefusal(t, 1, "run `docker login "+private+"`", arguments...)
		stdout, stderr, status := as("wrong-"+password, arguments...)
		require.Regexp(t, `^[^\n]*refused the credentials[^\n]*\n$`, stderr)
		require.NotContains(t, stderr, password)
		require.Equal(t, 1, status)
		require.Empty(t, stdout)
		_, stderr, status = as(password, arguments...)
		require.Zero(t, status, stderr)
	}
}
