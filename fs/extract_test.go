package fs_test

import (
	"archive/tar"
	"bytes"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff/apply"
	"github.com/containerd/containerd/v2/plugins/content/local"
	"github.com/moby/sys/userns"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

var stacks = flag.Int("stacks", 150, "random stacks of layers to compare with containerd's extraction")

type entries = []harness.TarEntry

// extractWithContainerd applies a tar on top of lowers, as BuildKit does.
func extractWithContainerd(t *testing.T, lowers []string, archive []byte) (string, error) {
	t.Helper()
	logrus.SetOutput(io.Discard)
	store, err := local.NewStore(t.TempDir())
	require.NoError(t, err)
	desc := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer, Digest: digest.FromBytes(archive), Size: int64(len(archive))}
	require.NoError(t, content.WriteBlob(t.Context(), store, "layer", bytes.NewReader(archive), desc))
	upper := t.TempDir()
	require.NoError(t, os.Chmod(upper, 0o755))
	_, err = apply.NewFileSystemApplier(store).Apply(t.Context(), desc, overlayOf(t, lowers, upper))
	return upper, err
}

// As root, containerd leaves whiteouts that hide nothing, and overlayfs may list them.
var strayWhiteout = regexp.MustCompile(`(?m)^.* is listed but missing\n`)

// way is how a layer is served.
type way int

const (
	lazy way = iota
	streamed
	native
)

func streamedLayerOf(t *testing.T, archive []byte) *fs.Layer {
	t.Helper()
	file, err := os.Create(path.Join(t.TempDir(), "layer.tar"))
	require.NoError(t, err)
	layer, err := fs.StreamLayer("the-layer", bytes.NewReader(harness.Gzip(archive)), digest.FromBytes(archive), file)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, layer.Close()) })
	return layer
}

// requireSameAsExtracted compares the layers that Stack accepts, and returns
// those it does not. Layers are lazy unless ways says otherwise.
func requireSameAsExtracted(t *testing.T, layers []entries, ways ...way) (declined []error) {
	t.Helper()
	var tree *fs.Tree
	var mounted, extracted []string
	var listing string
	ways = append(ways, make([]way, len(layers))...)
	for i, layer := range layers {
		archive, open := harness.Tar(layer...), layerOf
		if ways[i] == streamed {
			open = streamedLayerOf
		}
		next, err := fs.Stack(tree, open(t, archive))
		if err != nil {
			require.ErrorIs(t, err, index.ErrUnsupported)
			declined = append(declined, err)
			continue
		}
		listing += fmt.Sprintf("layer, way %d\n", ways[i])
		for _, entry := range layer {
			listing += fmt.Sprintf("  %c %q %q\n", entry.Typeflag, entry.Name, entry.Linkname)
		}
		dir, err := extractWithContainerd(t, extracted, archive)
		require.NoError(t, err, "a layer was accepted that containerd refuses:\n%s", listing)
		extracted = append(extracted, dir)
		if ways[i] == native {
			next, err = fs.Extracted(tree, dir)
			require.NoError(t, err)
		} else {
			dir = serve(t, next, fs.MountOptions{HonorPrivileges: true})
		}
		tree, mounted = next, append(mounted, dir)
	}
	if tree != nil {
		want := strayWhiteout.ReplaceAllString(dump(t, containerRoot(t, extracted)), "")
		got := dump(t, containerRoot(t, mounted))
		if slices.Contains(ways, native) {
			got = strayWhiteout.ReplaceAllString(got, "")
		}
		require.Equal(t, want, got, listing)
	}
	return declined
}

func file(name string) harness.TarEntry { return harness.File(name, 0o644, []byte("content of "+name)) }

func special(kind byte, name, link string) harness.TarEntry {
	return harness.TarEntry{Header: tar.Header{Typeflag: kind, Name: name, Linkname: link, Mode: 0o640, ModTime: time.Unix(1600000000, 0)}}
}

func with(entry harness.TarEntry, change func(*tar.Header)) harness.TarEntry {
	change(&entry.Header)
	return entry
}

func withXattr(entry harness.TarEntry, name, value string) harness.TarEntry {
	return with(entry, func(h *tar.Header) { h.PAXRecords = map[string]string{"SCHILY.xattr." + name: value} })
}

const netRawCapability = "\x01\x00\x00\x02\x00\x20\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

func TestCommonLayersAreExactAndAccepted(t *testing.T) {
	dir, symlink := harness.Dir, harness.Symlink
	base := entries{dir("d", 0o750), file("d/a"), dir("d/sub", 0o700), file("d/sub/b"), file("top"), symlink("lib", "d/sub")}
	for name, layers := range map[string][]entries{
		"whiteouts":                    {base, {file(".wh.top"), dir("d", 0o755), file("d/.wh.sub")}},
		"a whiteout of nothing":        {base, {dir("new", 0o755), file("new/.wh.ghost")}},
		"an opaque directory":          {base, {dir("d", 0o755), file("d/.wh..wh..opq"), file("d/new")}, {dir("d", 0o711), file("d/later")}},
		"a late opaque marker":         {base, {dir("d", 0o755), dir("d/sub", 0o755), file("d/sub/new"), file("d/.wh..wh..opq")}},
		"a file and a directory swap":  {base, {file("d"), dir("top", 0o755), file("top/x")}, {dir("d", 0o755)}},
		"deleted and made again":       {base, {file(".wh.d")}, {dir("d", 0o755), file("d/fresh")}},
		"parents missing from the tar": {base, {file("d/sub/c"), file("x/y/z")}},
		"prefixes and repeated names":  {{dir(".", 0o700), file("./a"), file("/b"), file("../c"), harness.File("a", 0o600, []byte("second")), file("\xff\n")}},
		"hard links":                   {{file("a"), special(tar.TypeLink, "b", "a"), special(tar.TypeLink, "c", "./b"), harness.File("a", 0o600, nil)}},
		"through its own symlink":      {{dir("usr", 0o755), symlink("bin", "usr"), file("bin/sh"), symlink("abs", "/usr"), file("abs/x")}},
		"a file of several chunks":     {{harness.File("big", 0o644, harness.Content(1, 700_001))}},
		"modes and owners and devices": {{
			with(harness.File("suid", 0o6755, []byte("x")), func(h *tar.Header) { h.Uid, h.Gid = 1000, 42 }), dir("tmp", 0o1777), special(tar.TypeFifo, "pipe", ""),
			with(special(tar.TypeChar, "null", ""), func(h *tar.Header) { h.Devmajor, h.Devminor = 1, 300 }),
		}},
		"extended attributes": {
			{withXattr(file("ping"), "security.capability", netRawCapability), withXattr(dir("d", 0o755), "user.low", "1"), withXattr(file("t"), "trusted.x", "1")},
			{withXattr(dir("d", 0o755), "user.high", "2"), withXattr(symlink("l", "d"), "user.x", "1"), withXattr(file("mac"), "com.apple.x", "1")},
		},
	} {
		t.Run(name, func(t *testing.T) { require.Empty(t, requireSameAsExtracted(t, layers)) })
	}
	// Only extraction through a mounted overlay can reach into lower layers.
	t.Run("lower symlinks and files", func(t *testing.T) {
		declined := requireSameAsExtracted(t, []entries{base, {file("lib/through")}, {special(tar.TypeLink, "link", "d/a")}})
		require.Equal(t, userns.RunningInUserNS(), len(declined) == 0, "%v", declined)
	})
}

func TestLayersThatCannotBeReproducedSayWhy(t *testing.T) {
	cases := map[string]entries{
		`extended attribute "system.posix_acl_access"`: {withXattr(file("f"), "system.posix_acl_access", "x")},
		`extended attribute "user.overlay.redirect"`:   {withXattr(harness.Dir("d", 0o755), "user.overlay.redirect", "/etc")},
		`link target "nowhere" is missing`:             {special(tar.TypeLink, "l", "nowhere")},
		"more than one symlink":                        {harness.Symlink("loop", "loop"), file("loop/f")},
		`"f" is not a directory`:                       {file("f"), file("f/g")},
	}
	if userns.RunningInUserNS() {
		cases["owner 70000000:0 is outside the user namespace"] = entries{with(file("f"), func(h *tar.Header) { h.Uid = 70000000 })}
	}
	for want, layer := range cases {
		_, err := fs.Stack(nil, layerOf(t, harness.Tar(layer...)))
		require.ErrorIs(t, err, index.ErrUnsupported)
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, "the-layer")
	}
}

// randomLayer draws from few names, so that entries keep running into each other.
func randomLayer(random *rand.Rand) (layer entries) {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	randomPath := func() string {
		return path.Join(pick("", "a", "a", "b"), pick("", "", "a", "b"), pick("a", "b", "f", "g"))
	}
	for range 1 + random.IntN(6) {
		name := randomPath()
		var entry harness.TarEntry
		switch kind := random.IntN(20); {
		case kind < 6:
			entry = harness.File(name, 0, harness.Content(random.Uint64(), random.IntN(50)))
		case kind < 12:
			entry = harness.Dir(name, 0)
		case kind < 14:
			entry = harness.Symlink(name, pick("", "", "/", "../")+randomPath())
		case kind < 16:
			if entry = special(tar.TypeLink, name, randomPath()); len(layer) > 0 && random.IntN(2) == 0 {
				entry.Linkname = layer[random.IntN(len(layer))].Name
			}
		case kind < 18:
			entry = harness.File(path.Join(path.Dir(name), ".wh."+path.Base(name)), 0, nil)
		case kind < 19:
			entry = harness.File(path.Join(path.Dir(name), ".wh..wh..opq"), 0, nil)
		default:
			entry = special(pick("3", "4", "6")[0], name, "")
			entry.Devmajor, entry.Devminor = 7, 9
		}
		entry.Name = pick("", "", "./", "/") + entry.Name
		entry.Mode, entry.Uid, entry.Gid = random.Int64N(0o10000), random.IntN(3), random.IntN(3)
		entry.ModTime, entry.Format = time.Unix(random.Int64N(1e9), random.Int64N(1e9)), tar.FormatPAX
		if random.IntN(4) == 0 {
			entry = withXattr(entry, pick("user.a", "user.b", "trusted.c"), fmt.Sprint(random.IntN(9)))
		} else if random.IntN(8) == 0 && entry.Typeflag == tar.TypeReg {
			entry = withXattr(entry, "security.capability", netRawCapability)
		}
		layer = append(layer, entry)
	}
	if random.IntN(2) == 0 {
		slices.SortStableFunc(layer, func(a, b harness.TarEntry) int { return len(path.Clean("/"+a.Name)) - len(path.Clean("/"+b.Name)) })
	}
	return layer
}

func TestRandomStacksAreExact(t *testing.T) {
	const layersPerStack = 5
	declined := 0
	for seed := range uint64(*stacks) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			var layers []entries
			var ways []way
			for range layersPerStack {
				layers, ways = append(layers, randomLayer(random)), append(ways, way(random.IntN(3)))
			}
			declined += len(requireSameAsExtracted(t, layers, ways...))
		})
	}
	require.Less(t, declined, *stacks*layersPerStack*2/3, "too few layers were compared")
}

func TestMergeGivesTheImagesRoot(t *testing.T) {
	tree, err := fs.Merge([]*fs.Layer{
		layerOf(t, harness.Tar(file("gone"), file("kept"), file("d/old"), file("e/old"))),
		layerOf(t, harness.Tar(file(".wh.gone"), file("d/new"), file("d/.wh..wh..opq"), file("e/new"), special(tar.TypeLink, "link", "kept"))),
	})
	require.NoError(t, err)
	root := serve(t, tree, fs.MountOptions{})
	require.Equal(t, []string{"d", "e", "kept", "link"}, list(t, root))
	require.Equal(t, []string{"new"}, list(t, root+"/d"))
	require.Equal(t, []string{"new", "old"}, list(t, root+"/e"))
	linked, err := readFile(root + "/link")
	require.NoError(t, err)
	require.Equal(t, "content of kept", string(linked))
}

func TestStreamedLayerMustMatchItsDiffID(t *testing.T) {
	dest, err := os.Create(path.Join(t.TempDir(), "layer.tar"))
	require.NoError(t, err)
	defer dest.Close()
	archive := harness.Tar(file("a"))
	_, err = fs.StreamLayer("the-layer", bytes.NewReader(append(archive, 0)), digest.FromBytes(archive), dest)
	require.ErrorIs(t, err, index.ErrCorrupt)
}
