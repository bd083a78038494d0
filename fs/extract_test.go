package fs_test

import (
	"archive/tar"
	"bytes"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/moby/sys/userns"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

type entries = []harness.TarEntry

func file(name string) harness.TarEntry { return harness.File(name, 0o644, []byte("content of "+name)) }

func special(kind byte, name, link string) harness.TarEntry {
	return harness.TarEntry{Header: tar.Header{Typeflag: kind, Name: name, Linkname: link, Mode: 0o640, ModTime: time.Unix(1600000000, 0)}}
}

func with(entry harness.TarEntry, change func(*tar.Header)) harness.TarEntry {
	change(&entry.Header)
	return entry
}

func withXattr(entry harness.TarEntry, name, value string) harness.TarEntry {
	return with(entry, func(h *tar.Header) {
		records := map[string]string{"SCHILY.xattr." + name: value}
		maps.Copy(records, h.PAXRecords)
		h.PAXRecords = records
	})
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
		"as deep as is allowed":        {append(nested(512), file(strings.Repeat("d/", 512)+"f"))},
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
		t.Run(name, func(t *testing.T) { require.Empty(t, requireSameAsExtracted(t, lazily(layers...)...).declined) })
	}
	// Only extraction through a mounted overlay can reach into lower layers.
	t.Run("lower symlinks and files", func(t *testing.T) {
		declined := requireSameAsExtracted(t, lazily(base, entries{file("lib/through")}, entries{special(tar.TypeLink, "link", "d/a")})...).declined
		require.Equal(t, userns.RunningInUserNS(), len(declined) == 0, "%v", declined)
	})
}

func nested(depth int) (layer entries) {
	for i := range depth {
		layer = append(layer, harness.Dir(strings.Repeat("d/", i)+"d", 0o755))
	}
	return layer
}

func implying(branches, depth int) (layer entries) {
	for i := range branches {
		layer = append(layer, harness.File(fmt.Sprint(i, strings.Repeat("/d", depth)), 0o644, nil))
	}
	return layer
}

func throughLongSymlink(files int) entries {
	links := entries{harness.Symlink("l", "m"), harness.Symlink("m", "missing"+strings.Repeat("/.", 2000))}
	return append(links, slices.Repeat(entries{harness.File("l/"+strings.Repeat("d/", 20)+"f", 0o644, nil)}, files)...)
}

func TestLayersThatCannotBeReproducedSayWhy(t *testing.T) {
	cases := map[string]entries{
		"the ACL is not valid":                              {withXattr(file("f"), accessACL, "x")},
		"only a directory can have a default ACL":           {withXattr(file("f"), defaultACL, aclOf("user:7:r--"))},
		"out of the layer":                                  {harness.Symlink("a", "b"), harness.Symlink("b", "/etc"), file("a/sub/f")},
		`link target "nowhere" is missing`:                  {special(tar.TypeLink, "l", "nowhere")},
		"too many symlinks":                                 {harness.Symlink("loop", "loop"), file("loop/f")},
		"depth of 513 directories exceeds the limit of 512": {file(strings.Repeat("d/", 513) + "f")},
		"513 directories exceeds the limit":                 nested(514),
		"does not list exceed the limit of 262144":          implying(600, 500),
		"through symlinks exceed the limit of 33554432":     throughLongSymlink(1000),
		`"f" is not a directory`:                            {file("f"), file("f/g")},
	}
	if userns.RunningInUserNS() {
		cases["owner 70000000:0 is outside the user namespace"] = entries{with(file("f"), func(h *tar.Header) { h.Uid = 70000000 })}
		cases["ACL names an ID outside the user namespace"] = entries{withXattr(file("f"), accessACL, aclOf("user:70000000:r--"))}
		cases[`"user.overlay.metacopy": overlayfs would act on it`] = entries{withXattr(file("f"), "user.overlay.metacopy", "y")}
		cases[`"security.ima": setxattr: operation not permitted`] = entries{withXattr(file("f"), "security.ima", imaHash)}
	}
	for want, layer := range cases {
		_, err := fs.Stack(nil, layerOf(t, harness.Tar(layer...)))
		require.ErrorIs(t, err, index.ErrUnsupported)
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, "the-layer")
	}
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

func TestMergeShowsLayersThatOnlyRootCanExtract(t *testing.T) {
	link := func(name, target string) harness.TarEntry { return special(tar.TypeLink, name, target) }
	merge := func(top ...harness.TarEntry) (*fs.Tree, error) {
		base := harness.Tar(file("d/old"), file("gone"), file("kept"), file("linked to whiteout"))
		return fs.Merge([]*fs.Layer{layerOf(t, base), layerOf(t, harness.Tar(top...))})
	}
	tree, err := merge(file("d/implied/new"), file("d/.wh..wh..opq"), link("link", "d/implied/new"), file(".wh.gone"), link("linked to whiteout", "gone"))
	require.NoError(t, err)
	root := serve(t, tree, fs.MountOptions{})
	require.Equal(t, []string{"d", "kept", "link"}, list(t, root))
	require.Equal(t, []string{"implied"}, list(t, root+"/d"))
	linked, err := readFile(root + "/link")
	require.NoError(t, err)
	require.Equal(t, "content of d/implied/new", string(linked))
	var stat unix.Stat_t
	require.NoError(t, unix.Stat(root+"/link", &stat))
	require.EqualValues(t, 2, stat.Nlink)

	_, err = merge(link("link", "nowhere"))
	require.ErrorContains(t, err, `link target "nowhere" is missing`)
}

func TestStreamedLayerMustMatchItsDiffID(t *testing.T) {
	dest, err := os.Create(path.Join(t.TempDir(), "layer.tar"))
	require.NoError(t, err)
	defer dest.Close()
	archive := harness.Tar(file("a"))
	_, err = fs.StreamLayer("the-layer", bytes.NewReader(append(archive, 0)), digest.FromBytes(archive), dest)
	require.ErrorIs(t, err, index.ErrCorrupt)
}
