package fs_test

import (
	"archive/tar"
	"cmp"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/moby/sys/userns"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/harness"
)

var stacks = flag.Int("stacks", 100, "random stacks of layers to compare with containerd's extraction")

type dice struct{ *rand.Rand }

func pick[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

// path picks from only a few names, so that entries often collide.
func (d dice) path() string {
	name := pick(d, "a", "b", "f", "g")
	if d.oneIn(12) {
		name = pick(d, strings.Repeat("long", 60), "caf\xe9", "été", "two\nlines \\", ".hidden", "...")
	}
	return path.Join(pick(d, "", "a", "a", "b"), pick(d, "", "", "a", "b"), name)
}

func (d dice) content() []byte {
	if !d.oneIn(12) {
		return harness.Content(d.Uint64(), d.IntN(50))
	}
	data := harness.Content(d.Uint64(), pick(d, 4096, 256<<10, 256<<10+1, d.IntN(600_000)))
	if d.oneIn(2) { // podman puts runs of zeros in separate chunks
		clear(data[d.IntN(len(data)/2+1):][:len(data)/3])
	}
	return data
}

func (d dice) entry(earlier entries) (entry harness.TarEntry) {
	switch name, kind := d.path(), d.IntN(20); {
	case kind < 7:
		return harness.File(name, 0, d.content())
	case kind < 12:
		return harness.Dir(name, 0)
	case kind < 14:
		return harness.Symlink(name, pick(d, "", "", "/", "../", "../../../")+d.path())
	case kind < 16:
		if entry = special(tar.TypeLink, name, d.path()); len(earlier) > 0 && !d.oneIn(4) {
			entry.Linkname = pick(d, earlier...).Name
		}
		return entry
	case kind < 18:
		return harness.File(path.Join(path.Dir(name), ".wh."+path.Base(name)), 0, nil)
	case kind < 19:
		return harness.File(path.Join(path.Dir(name), ".wh..wh..opq"), 0, nil)
	case d.oneIn(4):
		return harness.Dir(".", 0)
	default:
		if entry = special(pick[byte](d, tar.TypeChar, tar.TypeBlock, tar.TypeFifo), name, ""); entry.Typeflag != tar.TypeFifo {
			entry.Devmajor, entry.Devminor = 7, pick[int64](d, 9, 300)
		}
		return entry
	}
}

func (d dice) decorate(header *tar.Header, coarse bool) {
	header.Name = pick(d, "", "", "", "./", "./", "/", "../", "a/../") + header.Name
	header.Mode, header.Uid, header.Gid = d.Int64N(0o10000), pick(d, 0, 0, 1, 60000), d.IntN(3)
	header.Format, header.ModTime = pick(d, tar.FormatUSTAR, tar.FormatGNU, tar.FormatPAX, tar.FormatPAX), time.Unix(d.Int64N(1e9), 0)
	if d.oneIn(20) {
		header.ModTime = time.Unix(pick[int64](d, 0, -1000), 0)
	}
	if !coarse && header.Format == tar.FormatPAX {
		header.ModTime = header.ModTime.Add(time.Duration(d.Int64N(1e9)))
	}
	if !coarse && header.Format != tar.FormatUSTAR && d.oneIn(3) {
		header.AccessTime = time.Unix(d.Int64N(1e9), 0)
	}
	if d.oneIn(4) {
		header.PAXRecords = map[string]string{"SCHILY.xattr." + pick(d, "user.a", "user.b", "trusted.c"): pick(d, "1", "2", "\x00\xff")}
	} else if d.oneIn(8) && header.Typeflag == tar.TypeReg {
		header.PAXRecords = map[string]string{"SCHILY.xattr.security.capability": netRawCapability}
	}
	if name, value := d.interpretedXattr(header.Typeflag); d.oneIn(3) {
		*header = withXattr(harness.TarEntry{Header: *header}, name, value).Header
	}
	if tar.NewWriter(io.Discard).WriteHeader(header) != nil {
		header.Format = tar.FormatPAX
	}
}

// interpretedXattr picks an extended attribute that the kernel acts on.
func (d dice) interpretedXattr(kind byte) (name, value string) {
	acl := pick(d, aclOf(), aclOf("user:7:rw-"), aclOf("user:7:r-x", "user:60000:---", "group:2:rwx"))
	switch {
	case kind == tar.TypeDir && d.oneIn(2):
		return defaultACL, acl
	case d.oneIn(2):
		return accessACL, acl
	case d.oneIn(4):
		return pick(d, "security.selinux", "system.nfs4_acl"), selinuxLabel
	}
	return "user.overlay." + pick(d, "origin", "impure", "opaque", "redirect", "overlay.opaque"), "y"
}

func (d dice) layer() servedLayer {
	l := servedLayer{format: pick(d, append(indexedFormats, ours, ourCaches)...), way: pick(d, lazy, lazy, complete, streamed, native)}
	if (l.way == streamed || l.way == native) && d.oneIn(2) {
		l.format = pick(d, plainFormats...)
	}
	for range 1 + d.IntN(6) {
		entry := d.entry(l.entries)
		d.decorate(&entry.Header, l.format.coarse)
		if d.oneIn(30) {
			entry = globalHeader(entry.Name)
		}
		l.entries = append(l.entries, entry)
	}
	if d.oneIn(2) { // parents first, as in most tars
		slices.SortStableFunc(l.entries, func(a, b harness.TarEntry) int {
			return cmp.Compare(len(path.Clean("/"+a.Name)), len(path.Clean("/"+b.Name)))
		})
	}
	return l
}

func TestRandomStacksAreExact(t *testing.T) {
	const layersPerStack = 5
	var drawn, declined int
	byFormat, byWay := map[string]int{}, map[way]int{}
	for seed := range uint64(*stacks) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			d := dice{rand.New(rand.NewPCG(seed, 0))}
			var stack []servedLayer
			for range layersPerStack {
				stack = append(stack, d.layer())
			}
			c := requireSameAsExtracted(t, stack...)
			drawn, declined = drawn+layersPerStack, declined+len(c.declined)
			for _, layer := range c.compared {
				byFormat[layer.format.name]++
				byWay[layer.way]++
			}
		})
	}
	t.Logf("%d layers, of which %d were left to be extracted; compared: %v, %v", drawn, declined, byFormat, byWay)
	if drawn == *stacks*layersPerStack { // unless -run chose one seed
		require.Less(t, declined, drawn*2/3, "too few layers were compared")
		require.Len(t, byFormat, len(indexedFormats)+len(plainFormats))
		require.Len(t, byWay, 4)
	}
}

// For any layer that containerd can extract, the tools must be able to show the files and to predict whether
// the layer can be mounted.
func TestRandomStacksAreMergedAndPredicted(t *testing.T) {
	var declined int
	for seed := range uint64(*stacks) / 2 {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			d := dice{rand.New(rand.NewPCG(seed, 2))}
			var kept []servedLayer
			var layers []*fs.Layer
			var dirs []string
			var onDisk, predicted *fs.Tree
			for range 5 {
				described := servedLayer{d.layer().entries, plainFormats[0], streamed}
				layer, blob := described.open(t)
				dir, err := extractWithContainerd(t, dirs, described.format.mediaType, blob)
				if err != nil {
					continue
				}
				kept, layers, dirs = append(kept, described), append(layers, layer), append(dirs, dir)
				_, err = fs.Merge(layers)
				require.NoError(t, err, "%s", kept)

				_, want := fs.Stack(onDisk, layer)
				var got error
				predicted, got = fs.Predict(predicted, layer, userns.RunningInUserNS())
				require.Equal(t, want == nil, got == nil, "%v, %v: %s", want, got, kept)
				require.NotNil(t, predicted, "%s", kept)
				if want != nil {
					declined++
				}
				onDisk, err = fs.Extracted(onDisk, dir)
				require.NoError(t, err)
			}
		})
	}
	require.NotZero(t, declined)
}
