package unpack

import (
	"archive/tar"
	"bytes"
	"flag"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/diff/apply"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/continuity/sysx"
	"github.com/moby/sys/userns"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var stacks = flag.Int("stacks", 100, "random stacks of layers to compare with containerd's extraction")

func TestMain(m *testing.M) {
	logrus.SetLevel(logrus.ErrorLevel) // containerd warns of each device and attribute that it skips
	harness.MainWithMounts(m.Run)
}

// stack is a stack of overlayfs snapshots, laid out as containerd's snapshotter does.
type stack struct {
	*testing.T
	topFirst []string
}

func (s *stack) overlay(options ...string) []mount.Mount {
	if options = append(options, "lowerdir="+strings.Join(s.topFirst, ":")); userns.RunningInUserNS() {
		options = append(options, "userxattr")
	}
	return []mount.Mount{{Type: "overlay", Source: "overlay", Options: options}}
}

func (s *stack) prepare() []mount.Mount {
	upper := s.TempDir()
	mounts := []mount.Mount{{Type: "bind", Source: upper, Options: []string{"rbind", "rw"}}}
	if len(s.topFirst) > 0 {
		mounts = s.overlay("workdir="+s.TempDir(), "upperdir="+upper)
	}
	s.topFirst = slices.Insert(s.topFirst, 0, upper)
	return mounts
}

func (s *stack) extract(layer []byte, mounts []mount.Mount) error {
	_, err := apply.NewFileSystemApplier(blobInMemory{bytes.NewReader(layer)}).Apply(s.Context(), ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer}, mounts)
	return err
}

// unpack adds a layer by staging it. If that was declined, it extracts the layer normally and returns the reason.
func (s *stack) unpack(layer []byte) (declined error) {
	mounts := s.prepare()
	staged, declined := stage(s.Context(), bytes.NewReader(layer), s.TempDir())
	if declined == nil {
		require.Equal(s, digest.FromBytes(layer), staged.tar.Digest)
		declined = staged.commit(s.Context(), mounts, upperDir(mounts))
	}
	if declined != nil {
		require.NoError(s, empty(upperDir(mounts)))
		_ = s.extract(layer, mounts) // fails exactly when the oracle's extraction fails
	}
	return declined
}

// dump prints the merged tree. It omits times that come from the moment of extraction.
func (s *stack) dump() string {
	var text strings.Builder
	links := map[uint64]string{}
	view := stack{s.T, append(slices.Clone(s.topFirst), s.TempDir())}
	require.NoError(s, mount.WithTempMount(s.Context(), view.overlay(), func(root string) error {
		return filepath.WalkDir(root, func(file string, _ fs.DirEntry, err error) error {
			var stat unix.Stat_t
			if name := strings.TrimPrefix(file, root); err == nil && name != "" && unix.Lstat(file, &stat) == nil {
				fmt.Fprintf(&text, "%s %o %d:%d %d", name, stat.Mode, stat.Uid, stat.Gid, stat.Rdev)
				if stat.Mtim.Sec < 1.5e9 {
					fmt.Fprint(&text, " ", stat.Mtim)
				}
				if target, err := os.Readlink(file); err == nil {
					fmt.Fprint(&text, " -> ", target)
				} else if stat.Mode&unix.S_IFMT == unix.S_IFREG {
					content, _ := os.ReadFile(file)
					if links[stat.Ino] == "" {
						links[stat.Ino] = name
					}
					fmt.Fprintf(&text, " %q, one of %d with %s", content, stat.Nlink, links[stat.Ino])
				}
				xattrs, _ := sysx.LListxattr(file)
				for _, xattr := range slices.Sorted(slices.Values(xattrs)) {
					value, _ := sysx.LGetxattr(file, xattr)
					fmt.Fprintf(&text, " %s=%q", xattr, value)
				}
				text.WriteString("\n")
			}
			return err
		})
	}))
	return text.String()
}

// randomLayer returns a random tar. It uses only a few names, so that entries often collide. Most layers have entries
// for their parent directories, like the layers that real builders make.
func randomLayer(random *rand.Rand) []byte {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	somewhere := func() string {
		return path.Join(pick("", "a", "a", "b"), pick("", "", "a", "b"), pick("a", "b", "f", "g", "h"))
	}
	var entries []harness.TarEntry
	listsParents, listed := random.IntN(3) > 0, map[string]bool{".": true}
	for range 1 + random.IntN(7) {
		name := somewhere()
		for _, parent := range []string{path.Dir(path.Dir(name)), path.Dir(name)} {
			if listsParents && !listed[parent] {
				entries, listed[parent] = append(entries, harness.Dir(parent, 0)), true
			}
		}
		entry := harness.File(name, 0, harness.Content(random.Uint64(), 8))
		switch kind := random.IntN(16); {
		case kind < 3:
			entry = harness.Dir(name, 0)
		case kind < 5:
			entry = harness.Symlink(name, pick("", "/", "../")+somewhere())
		case kind < 6 && len(entries) > 0:
			entry = harness.Symlink(name, pick(somewhere(), entries[len(entries)-1].Name, entries[len(entries)-1].Name))
			entry.Typeflag = tar.TypeLink
		case kind < 8:
			entry = harness.File(path.Join(path.Dir(name), ".wh."+path.Base(name)), 0, nil)
		case kind < 9:
			entry = harness.File(path.Join(path.Dir(name), opaqueMarker), 0, nil)
		case kind < 10:
			entry.Typeflag, entry.Content, entry.Devmajor = []byte{tar.TypeChar, tar.TypeFifo}[random.IntN(2)], nil, 7
		}
		entries = append(entries, entry)
	}
	for i := range entries {
		header := &entries[i].Header
		header.Name, header.Format = pick("", "", "./", "/", "../")+header.Name, tar.FormatPAX
		header.Mode, header.Uid, header.Gid = random.Int64N(0o10000), random.IntN(3), random.IntN(3)
		header.ModTime = time.Unix(random.Int64N(1e9), random.Int64N(1e9))
		if random.IntN(4) == 0 {
			header.PAXRecords = map[string]string{"SCHILY.xattr." + pick("user.a", "user.b"): pick("1", "\x00\xff")}
		}
	}
	return harness.Tar(entries...)
}

func TestRandomStacksAreAsContainerdExtractsThem(t *testing.T) {
	var compared, unpacked int
	for seed := range *stacks {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random, oracle, ours := rand.New(rand.NewPCG(uint64(seed), 0)), &stack{T: t}, &stack{T: t}
			for range 5 {
				layer := randomLayer(random)
				refusal, declined := oracle.extract(layer, oracle.prepare()), ours.unpack(layer)
				if refusal != nil {
					require.Error(t, declined, "containerd refuses it: %v", refusal)
					oracle.topFirst, ours.topFirst = oracle.topFirst[1:], ours.topFirst[1:]
					continue
				}
				require.Equal(t, oracle.dump(), ours.dump())
				if compared++; declined == nil {
					unpacked++
				}
			}
		})
	}
	t.Logf("%d of %d layers were unpacked alone", unpacked, compared)
	require.Greater(t, unpacked, compared/2)
}

func TestFilesInheritADefaultACLFromBelow(t *testing.T) {
	shared := harness.Dir("shared", 0o755)
	// This ACL is version 2, followed by entries for the owner, user 1, the group, the mask and others.
	shared.PAXRecords = map[string]string{"SCHILY.xattr.system.posix_acl_default": "\x02\x00\x00\x00" +
		"\x01\x00\x07\x00\xff\xff\xff\xff\x02\x00\x07\x00\x01\x00\x00\x00\x04\x00\x05\x00\xff\xff\xff\xff\x10\x00\x07\x00\xff\xff\xff\xff\x20\x00\x05\x00\xff\xff\xff\xff"}
	oracle, ours := &stack{T: t}, &stack{T: t}
	for _, layer := range [][]byte{harness.Tar(shared), harness.Tar(harness.Dir("shared", 0o755), harness.File("shared/file", 0o664, nil))} {
		require.NoError(t, oracle.extract(layer, oracle.prepare()))
		_ = ours.unpack(layer)
	}
	// As root, containerd bypasses overlayfs and writes to the upper directory, so no ACL is inherited.
	require.Equal(t, userns.RunningInUserNS(), strings.Contains(ours.dump(), "posix_acl_access"))
	require.Equal(t, oracle.dump(), ours.dump())
}
