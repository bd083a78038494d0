package storedmount

import (
	"bytes"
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

// save saves a tree, and also returns the size of the new pack.
func (s store) save(t *testing.T, root *File, earlier Stored) (saved Saved, sent int64) {
	scratch := must(os.CreateTemp(t.TempDir(), ""))(t)
	defer scratch.Close()
	saved = must(Save(t.Context(), root, SaveOptions{Packs: earlier.Packs, Sources: s.source, MaxSize: 1 << 30, Scratch: scratch}))(t)
	for _, blob := range saved.Blobs() {
		if made := saved.New[blob.Digest]; made != nil {
			if s[blob.Digest] = must(io.ReadAll(io.NewSectionReader(made, 0, blob.Size)))(t); blob != saved.Listing {
				sent += blob.Size
			}
		}
	}
	return saved, sent
}

func (s store) tree(t *testing.T, stored Stored) *File {
	return must(stored.Tree(must(stored.FetchListing(t.Context(), s.source))(t)))(t)
}

func (s store) extract(t *testing.T, stored Stored) string {
	dir := t.TempDir()
	must(Extract(t.Context(), s.tree(t, stored), dir, stored.Packs, s.source))(t)
	return dir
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
	switch random.IntN(12) {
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
			saved, size := blobs.save(t, must(Scan(t.Context(), dir))(t), state)
			state, sent = saved.Stored, sent+size
			want := describe(t, dir)
			dir = blobs.extract(t, state)
			require.Equal(t, want, describe(t, dir), "seed %d", seed)

			var stored int64
			for _, pack := range state.Packs {
				stored += pack.Size
			}
			require.LessOrEqual(t, len(state.Packs), maxPacks)
			require.Less(t, stored, 2*state.Size+int64(len(state.Packs))*(toleratedDeadBytes+10_000)+1)
		}
		require.Less(t, sent, 2*written, "merges must not send the same files again and again")
	}
}

func TestManySmallChangesLeaveALargePackAlone(t *testing.T) {
	random, blobs, dir := rand.New(rand.NewPCG(1, 1)), store{}, t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/large", noise(random, 5<<20), 0o644))
	first, _ := blobs.save(t, must(Scan(t.Context(), dir))(t), Stored{})
	state := first.Stored
	for i := range 50 {
		// The earlier files are not on disk, as under an overlay, so a merge must read their packs.
		upper := t.TempDir()
		content := noise(random, 10_000)
		require.NoError(t, os.WriteFile(fmt.Sprint(upper, "/", i), content, 0o644))
		require.NoError(t, os.WriteFile(fmt.Sprint(dir, "/", i), content, 0o644))
		saved, _ := blobs.save(t, must(ScanOverlay(t.Context(), upper, overlayfs.UserPrefix, blobs.tree(t, state)))(t), state)
		state = saved.Stored
		require.LessOrEqual(t, len(state.Packs), maxPacks)
		require.Equal(t, first.Packs[0].Digest, state.Packs[0].Digest)
	}
	extracted := blobs.extract(t, state)
	for _, entry := range must(os.ReadDir(dir))(t) {
		require.Equal(t, must(os.ReadFile(dir+"/"+entry.Name()))(t), must(os.ReadFile(extracted+"/"+entry.Name()))(t))
	}
}

func TestAFileThatIsKnownIsReadAgainOnlyOnceItChanges(t *testing.T) {
	blobs, dir := store{}, t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/file", []byte("before"), 0o644))
	first, _ := blobs.save(t, must(Scan(t.Context(), dir))(t), Stored{})
	place := func() Place {
		root := must(Scan(t.Context(), dir))(t)
		packs, _ := openAll(t.Context(), first.Packs, blobs.source)
		root.Children[0].local.path += " cannot be read"
		if placeLocalFiles(t.Context(), root.Children, packs, first.Known, nil) != nil {
			return Place{}
		}
		return root.Children[0].Place
	}
	require.Equal(t, Place{first.Packs[0].Digest, 0}, place())
	modified := must(os.Stat(dir + "/file"))(t).ModTime()
	time.Sleep(20 * time.Millisecond) // the kernel's clock for files is coarse
	require.NoError(t, os.WriteFile(dir+"/file", []byte("after!"), 0o644))
	require.NoError(t, os.Chtimes(dir+"/file", modified, modified))
	require.Zero(t, place())
}

func TestATouchedFileIsHashedAheadAndAgainOnlyOnceItChanges(t *testing.T) {
	blobs, dir := store{}, t.TempDir()
	write := func(name, text string) {
		time.Sleep(20 * time.Millisecond) // the kernel's clock for files is coarse
		require.NoError(t, os.WriteFile(dir+"/"+name, []byte(text), 0o644))
	}
	write("file", "before")
	first, _ := blobs.save(t, must(Scan(t.Context(), dir))(t), Stored{})
	packs, _ := openAll(t.Context(), first.Packs, blobs.source)
	write("file", "before")
	write("new", "other")
	require.Len(t, HashTouched(t.Context(), must(ScanOverlay(t.Context(), dir, overlayfs.UserPrefix, blobs.tree(t, first.Stored)))(t), nil, nil), 1)
	root := must(Scan(t.Context(), dir))(t)
	hashes := HashTouched(t.Context(), root, first.Known, nil)
	require.Len(t, hashes, 1)

	root.Children[0].local.path += " cannot be read"
	require.NoError(t, placeLocalFiles(t.Context(), root.Children, packs, first.Known, hashes))
	require.Equal(t, Place{first.Packs[0].Digest, 0}, root.Children[0].Place)
	write("file", "after!")
	root = must(Scan(t.Context(), dir))(t)
	require.NoError(t, placeLocalFiles(t.Context(), root.Children, packs, first.Known, hashes))
	require.Zero(t, root.Children[0].Place)
}

func TestAListingCannotLeadOutOfItsDirectory(t *testing.T) {
	for _, names := range [][]string{{".."}, {"."}, {""}, {"a/b"}, {"a\x00"}, {"a", "a"}, {"b", "a"}, {strings.Repeat("n", 256)}} {
		root := Directory("", 0o755, 0, 0)
		for _, name := range names {
			root.Children = append(root.Children, Directory(name, 0o755, 0, 0))
		}
		_, err := decodeListing(encodeListing(root, nil), nil)
		require.ErrorIs(t, err, index.ErrCorrupt, "%q", names)
	}
	_, err := decodeListing([]byte{2}, nil)
	require.ErrorContains(t, err, "does not know version 2")
}

func TestAListingThatDisagreesWithItsPackIsRefused(t *testing.T) {
	blobs, dir := store{}, t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/file", []byte("content"), 0o644))
	saved, _ := blobs.save(t, must(Scan(t.Context(), dir))(t), Stored{})
	for _, lie := range []func(*File){func(f *File) { f.Size++ }, func(f *File) { f.Place.Number++ }} {
		root := blobs.tree(t, saved.Stored)
		lie(root.Children[0])
		_, err := Extract(t.Context(), root, t.TempDir(), saved.Packs, blobs.source)
		require.ErrorIs(t, err, index.ErrCorrupt)
		_, err = Save(t.Context(), root, SaveOptions{Packs: saved.Packs, Sources: blobs.source, MaxSize: 1 << 20})
		require.ErrorIs(t, err, index.ErrCorrupt)
	}
}
