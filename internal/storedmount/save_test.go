package storedmount

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/util/overlayfs"
)

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

// store holds the blobs of every state that was saved.
type store map[digest.Digest][]byte

func (s store) source(blob digest.Digest) fetch.Source { return fetch.File(bytes.NewReader(s[blob])) }

// save saves a tree, and also returns the size of the new packs.
func (s store) save(t *testing.T, tree *Tree, earlier Stored, changes ...func(*SaveOptions)) (saved Saved, sent int64) {
	scratch := must(os.CreateTemp(t.TempDir(), ""))(t)
	defer scratch.Close()
	options := SaveOptions{Reusable: earlier.Packs, Sources: s.source, MaxSize: 1 << 30, PackSize: DefaultPackSize, Scratch: scratch}
	for _, change := range changes {
		change(&options)
	}
	saved = must(Save(t.Context(), tree, options))(t)
	for _, blob := range saved.Blobs() {
		if made := saved.New[blob.Digest]; made != nil {
			if s[blob.Digest] = must(io.ReadAll(io.NewSectionReader(made, 0, blob.Size)))(t); blob != saved.Listing {
				sent += blob.Size
			}
		}
	}
	return saved, sent
}

func (s store) tree(t *testing.T, stored Stored) *Tree {
	return must(stored.Tree(must(stored.FetchListing(t.Context(), s.source))(t)))(t)
}

func (s store) extract(t *testing.T, stored Stored) string {
	dir := t.TempDir()
	_, damage, err := Extract(t.Context(), s.tree(t, stored), dir, s.source)
	require.NoError(t, err)
	require.Zero(t, damage.Files)
	return dir
}

func scan(t *testing.T, dir string) *Tree { return must(Scan(t.Context(), dir))(t) }

// directoryWith returns a directory with a file of noise at each path.
func directoryWith(t *testing.T, size int, paths ...string) string {
	dir, random := t.TempDir(), rand.New(rand.NewPCG(1, 1))
	for _, path := range paths {
		require.NoError(t, os.MkdirAll(filepath.Dir(dir+"/"+path), 0o755))
		require.NoError(t, os.WriteFile(dir+"/"+path, noise(random, size), 0o644))
	}
	return dir
}

func regularFiles(tree *Tree) (paths []string) {
	for path, f := range tree.Root.All() {
		if f.Type() == unix.S_IFREG {
			paths = append(paths, path)
		}
	}
	return paths
}

// describe lists a directory using system calls directly, so that the result does not depend on Scan.
func describe(t *testing.T, dir string) (lines []string) {
	firstNames := map[uint64]string{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		var stat unix.Stat_t
		require.NoError(t, unix.Lstat(path, &stat))
		if _, ok := firstNames[stat.Ino]; !ok {
			firstNames[stat.Ino] = path[len(dir):]
		}
		detail, _ := os.Readlink(path)
		if entry.Type().IsRegular() {
			value := make([]byte, 10)
			n, _ := unix.Getxattr(path, "user.note", value)
			detail = fmt.Sprintf("%s %q", digest.FromBytes(must(os.ReadFile(path))(t)).Encoded()[:8], value[:max(n, 0)])
		}
		lines = append(lines, fmt.Sprintf("%q %o %d %q %s", path[len(dir):], stat.Mode, stat.Mtim.Nano(), firstNames[stat.Ino], detail))
		return err
	}))
	return lines
}

func noise(random *rand.Rand, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32()), byte(random.Uint32()), byte(random.Uint32())}).Read(data)
	return data
}

// change makes a random change in dir, which may fail. It returns how many bytes of new content it wrote.
func change(random *rand.Rand, dir string) (written int) {
	pick := func() string {
		return filepath.Join(dir, []string{"", "", "d", "d/e"}[random.IntN(4)], []string{"a", "b", "c", "f", "g", "h", ".wh.a", "\xff\n", "d", "e"}[random.IntN(10)])
	}
	path := pick()
	if info, err := os.Lstat(path); err == nil && !info.IsDir() && !info.Mode().IsRegular() {
		_ = os.Remove(path) // a write would follow a symlink or block on a FIFO
	}
	switch random.IntN(14) {
	case 0:
		_ = os.RemoveAll(path)
	case 1:
		_ = os.MkdirAll(filepath.Join(dir, "d/e"), 0o750)
	case 2:
		_ = os.Rename(path, pick())
	case 3:
		_ = os.Link(path, pick())
	case 4:
		_, _ = os.Symlink("../../outside", path), unix.Mkfifo(pick(), 0o640)
	case 5:
		_ = os.Chtimes(path, time.Time{}, time.Unix(random.Int64N(1<<31), random.Int64N(1e9)))
	case 7:
		_ = os.Truncate(path, random.Int64N(2<<20))
	case 8:
		written = 5000
		_ = writeAt(path, random.Int64N(2<<20), noise(random, written))
	case 6:
		if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() {
			_, _ = os.Chmod(path, 0o700|os.FileMode(random.IntN(0o100))), unix.Setxattr(path, "user.note", []byte("\x00note"), 0)
		}
	default:
		written = []int{0, 1, 3000, index.ChunkSize, index.ChunkSize + 1, 900_000}[random.IntN(6)]
		_ = os.WriteFile(path, noise(random, written), 0o644)
	}
	return written
}

func TestEveryStateComesBackAndThePacksStayBounded(t *testing.T) {
	for seed := range uint64(4) {
		random, blobs, dir := rand.New(rand.NewPCG(seed, 0)), store{}, t.TempDir()
		var state Stored
		var written, sent int64
		for range 40 {
			for range 1 + random.IntN(6) {
				written += int64(change(random, dir))
			}
			saved, size := blobs.save(t, scan(t, dir), state)
			state, sent = saved.Stored, sent+size
			want := describe(t, dir)
			dir = blobs.extract(t, state)
			require.Equal(t, want, describe(t, dir), "seed %d", seed)

			var stored int64
			for _, pack := range state.Packs {
				stored += pack.Size
			}
			require.LessOrEqual(t, len(state.Packs), maxSmallPacks)
			require.Less(t, stored, 2*state.Size+int64(len(state.Packs))*(toleratedDeadBytes+10_000)+1)
		}
		require.Less(t, sent, 3*written, "merges must not send the same files again and again")
	}
}

func TestManySmallChangesLeaveALargePackAlone(t *testing.T) {
	random, blobs, dir := rand.New(rand.NewPCG(1, 1)), store{}, t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/large", noise(random, 5<<20), 0o644))
	first, _ := blobs.save(t, scan(t, dir), Stored{})
	state := first.Stored
	for i := range 50 {
		// The earlier files are not on disk, as in a lazy mount, so a merge must read their packs.
		upper := t.TempDir()
		content := noise(random, 10_000)
		require.NoError(t, os.WriteFile(fmt.Sprint(upper, "/", i), content, 0o644))
		require.NoError(t, os.WriteFile(fmt.Sprint(dir, "/", i), content, 0o644))
		saved, _ := blobs.save(t, must(ScanUpper(t.Context(), upper, overlayfs.UserPrefix, blobs.tree(t, state)))(t), state)
		state = saved.Stored
		require.LessOrEqual(t, len(state.Packs), maxSmallPacks)
		require.Equal(t, first.Packs[0].Digest, state.Packs[0].Digest)
	}
	extracted := blobs.extract(t, state)
	for _, entry := range must(os.ReadDir(dir))(t) {
		require.Equal(t, must(os.ReadFile(dir+"/"+entry.Name()))(t), must(os.ReadFile(extracted+"/"+entry.Name()))(t))
	}
}

func TestAFileThatIsKnownIsReadAgainOnlyOnceItChanges(t *testing.T) {
	blobs, dir := store{}, directoryWith(t, 6, "file")
	first, _ := blobs.save(t, scan(t, dir), Stored{})
	unreadFiles := func() []string {
		tree := scan(t, dir)
		tree.dir += " cannot be read"
		saved, _ := blobs.save(t, tree, first.Stored, func(o *SaveOptions) { o.Known = first.Known })
		return regularFiles(blobs.tree(t, saved.Stored))
	}
	require.Equal(t, []string{"file"}, unreadFiles())
	modified := must(os.Stat(dir + "/file"))(t).ModTime()
	time.Sleep(20 * time.Millisecond) // the kernel's clock for files is coarse
	require.NoError(t, os.WriteFile(dir+"/file", []byte("after!"), 0o644))
	require.NoError(t, os.Chtimes(dir+"/file", modified, modified))
	require.Empty(t, unreadFiles())
}

func TestAChangeInALargeFileSendsOneChunk(t *testing.T) {
	blobs, dir := store{}, directoryWith(t, 5<<20, "large")
	first, _ := blobs.save(t, scan(t, dir), Stored{})
	require.NoError(t, writeAt(dir+"/large", 3_000_000, []byte("row")))
	second, sent := blobs.save(t, scan(t, dir), first.Stored)
	require.InDelta(t, index.ChunkSize, sent, 2000)
	require.Equal(t, describe(t, dir), describe(t, blobs.extract(t, second.Stored)))
}

func TestPacksStayWithinTheirSize(t *testing.T) {
	blobs, dir := store{}, directoryWith(t, 3<<20, "a", "b")
	first, _ := blobs.save(t, scan(t, dir), Stored{})
	require.Len(t, first.Packs, 1)
	smaller, _ := blobs.save(t, blobs.tree(t, first.Stored), Stored{}, func(o *SaveOptions) {
		o.PackSize, o.Refused = MinPackSize, []digest.Digest{first.Packs[0].Digest}
	})
	for _, pack := range smaller.Packs {
		require.LessOrEqual(t, pack.Size, int64(MinPackSize))
	}
	require.Equal(t, describe(t, dir), describe(t, blobs.extract(t, smaller.Stored)))
	_, sent := blobs.save(t, scan(t, dir), smaller.Stored, func(o *SaveOptions) { o.PackSize = MinPackSize })
	require.Zero(t, sent, "full packs are not merged")
}

func TestFilesThatAreBeingWrittenAreLeftOut(t *testing.T) {
	start := writable.TimeOf(time.Now().Add(-time.Second))
	blobs, dir := store{}, directoryWith(t, 10, "closed", "open", "rewritten", "removed")
	open := must(os.OpenFile(dir+"/open", os.O_WRONLY, 0))(t)
	defer open.Close()
	tree := scan(t, dir)
	require.Equal(t, 1, tree.LeaveOutUnfinished(start))
	require.NoError(t, errors.Join(os.WriteFile(dir+"/rewritten", nil, 0), os.Remove(dir+"/removed")))
	saved, _ := blobs.save(t, tree, Stored{})
	require.Equal(t, 2, saved.Unfinished)
	require.Equal(t, []string{"closed"}, regularFiles(blobs.tree(t, saved.Stored)))
}

func TestAListingCannotLeadOutOfItsDirectory(t *testing.T) {
	directory := func() *writable.Inode { return &writable.Inode{Mode: unix.S_IFDIR} }
	for _, names := range [][]string{{".."}, {"."}, {""}, {"a/b"}, {"a\x00"}, {"a", "a"}, {"b", "a"}, {strings.Repeat("n", 256)}} {
		root := directory()
		for _, name := range names {
			root.Children = append(root.Children, writable.Entry{Name: name, Inode: directory()})
		}
		_, err := Stored{}.decode(Encode(root), false)
		require.ErrorIs(t, err, index.ErrCorrupt, "%q", names)
	}
	_, err := Stored{}.decode([]byte{3}, false)
	require.ErrorContains(t, err, "does not know version 3")
}

func TestOnlyThisMachinesListingsReachDevicesAndLocalBytes(t *testing.T) {
	for _, f := range []*writable.Inode{
		{Mode: unix.S_IFBLK}, {Mode: unix.S_IFCHR, Device: 259},
		{Mode: unix.S_IFREG, Size: 1, Extents: []writable.Extent{{Size: 1, Pack: writable.Local}}},
	} {
		text := Encode(&writable.Inode{Mode: unix.S_IFDIR, Children: []writable.Entry{{Name: "f", Inode: f}}})
		_, err := Stored{}.decode(text, false)
		require.ErrorIs(t, err, index.ErrCorrupt)
		must(Decode(text, nil))(t)
	}
}

func TestAListingThatDisagreesWithItsPackIsRefused(t *testing.T) {
	blobs, dir := store{}, directoryWith(t, 7, "file")
	saved, _ := blobs.save(t, scan(t, dir), Stored{})
	for _, lie := range []writable.Extent{{Size: 8}, {Size: 7, At: 1}, {Size: 7, Chunk: 1}} {
		tree := blobs.tree(t, saved.Stored)
		tree.Root.Children[0].Extents[0] = lie
		_, _, err := Extract(t.Context(), tree, t.TempDir(), blobs.source)
		require.ErrorIs(t, err, index.ErrCorrupt)
		_, err = Save(t.Context(), tree, SaveOptions{Sources: blobs.source, MaxSize: 1 << 20})
		require.ErrorIs(t, err, index.ErrCorrupt)
	}
}
