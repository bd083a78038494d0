package storedmount

// This file finds the files on disk whose contents are already stored in a pack.

import (
	"cmp"
	"context"
	"crypto/sha256"
	"io"
	"runtime"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/index"
)

// Known maps files on disk to where their contents are stored, so that the files need not be read again.
type Known map[stamp]Place

func (k Known) add(s stamp, place Place) {
	if s.isReliable() {
		k[s] = place
	}
}

// contentKey is the SHA-256 of the digests of a file's chunks. It can be computed from a pack's index without
// reading the file.
type contentKey [sha256.Size]byte

func keyOfChunks(chunks []index.Chunk) contentKey {
	all := sha256.New()
	for i := range chunks {
		all.Write(chunks[i].SHA256[:])
	}
	return contentKey(all.Sum(nil))
}

func keyOfFile(ctx context.Context, f *File, buffer []byte) (contentKey, error) {
	file, err := openWithoutAtime(f.local.path)
	if err != nil {
		return contentKey{}, err
	}
	defer file.Close()
	all := sha256.New()
	for left := f.Size; left > 0; left -= index.ChunkSize {
		chunk := buffer[:min(left, index.ChunkSize)]
		if _, err := io.ReadFull(file, chunk); err != nil || ctx.Err() != nil {
			return contentKey{}, cmp.Or(err, context.Cause(ctx))
		}
		sum := sha256.Sum256(chunk)
		all.Write(sum[:])
	}
	return contentKey(all.Sum(nil)), nil
}

// Hashes has the content keys of files on disk that have already been read.
type Hashes map[stamp]contentKey

// HashTouched hashes the files that have probably only been touched, so that [Save] need not. It reuses the
// keys in hashes, which may be nil, and stops when ctx ends. It ignores read errors, which Save will report.
func HashTouched(ctx context.Context, root *File, known Known, hashes Hashes) Hashes {
	wasKnown := map[stamp]bool{}
	for s := range known {
		wasKnown[stamp{inode: s.inode, size: s.size}] = true
	}
	touched := slices.DeleteFunc(root.withContent(), func(f *File) bool {
		return f.local == nil || known[f.local.stamp] != Place{} || !f.local.stamp.isReliable() ||
			!f.local.hidesSameSize && !wasKnown[stamp{inode: f.local.stamp.inode, size: f.Size}]
	})
	hashes, _ = hashAll(ctx, touched, hashes)
	return hashes
}

// hashAll returns the content keys of files, reading only the files that are missing from earlier. After an
// error, it still returns the keys that it has found.
func hashAll(ctx context.Context, files []*File, earlier Hashes) (Hashes, error) {
	keys := make([]contentKey, len(files))
	for i, f := range files {
		keys[i] = earlier[f.local.stamp]
	}
	var taken atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for range min(runtime.GOMAXPROCS(0), len(files)) {
		group.Go(func() (err error) {
			buffer := make([]byte, index.ChunkSize)
			for i := int(taken.Add(1)) - 1; i < len(files) && err == nil; i = int(taken.Add(1)) - 1 {
				if keys[i] == (contentKey{}) {
					keys[i], err = keyOfFile(ctx, files[i], buffer)
				}
			}
			return err
		})
	}
	err, hashes := group.Wait(), Hashes{}
	for i, key := range keys {
		if key != (contentKey{}) {
			hashes[files[i].local.stamp] = key
		}
	}
	return hashes, err
}

// placeLocalFiles sets the Place of each file on disk whose content one of the packs has, under any name.
func placeLocalFiles(ctx context.Context, files []*File, packs openPacks, known Known, hashes Hashes) error {
	unknown, sizes := []*File{}, map[int64]bool{}
	for _, f := range files {
		if f.local == nil {
			continue
		} else if place := known[f.local.stamp]; packs.find(place.Pack) != nil {
			f.Place = place
		} else {
			unknown, sizes[f.Size] = append(unknown, f), false
		}
	}
	stored := map[contentKey]Place{}
	for _, pack := range packs {
		for number, entry := range pack.index.Entries {
			if _, isWanted := sizes[entry.Size]; isWanted {
				key := keyOfChunks(pack.index.Chunks[entry.FirstChunk:entry.EndChunk])
				if _, isFound := stored[key]; !isFound {
					stored[key], sizes[entry.Size] = Place{pack.Digest, number}, true
				}
			}
		}
	}

	unknown = slices.DeleteFunc(unknown, func(f *File) bool { return !sizes[f.Size] })
	hashes, err := hashAll(ctx, unknown, hashes)
	if err != nil {
		return err
	}
	for _, f := range unknown {
		f.Place = stored[hashes[f.local.stamp]]
	}
	return nil
}
