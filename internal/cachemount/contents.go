package cachemount

// Finding the files on disk whose contents are stored already.

import (
	"context"
	"crypto/sha256"
	"io"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/index"
)

// chunkSize is where index.Write cuts files.
const chunkSize = 256 << 10

// Known says where the contents of files on disk were last seen, so that they need not be read again.
type Known map[stamp]Place

func (k Known) add(s stamp, place Place) {
	if s.changeTime%int64(time.Second) != 0 { // else the filesystem's times may be too coarse to show a change
		k[s] = place
	}
}

// contentKey is the SHA-256 of a file's chunks' digests, which a pack's index gives without a read.
type contentKey [sha256.Size]byte

func keyOfChunks(chunks []index.Chunk) contentKey {
	all := sha256.New()
	for i := range chunks {
		all.Write(chunks[i].SHA256[:])
	}
	return contentKey(all.Sum(nil))
}

func keyOfFile(f *File, buffer []byte) (contentKey, error) {
	file, err := openUnseen(f.local.path)
	if err != nil {
		return contentKey{}, err
	}
	defer file.Close()
	all := sha256.New()
	for left := f.Size; left > 0; left -= chunkSize {
		chunk := buffer[:min(left, chunkSize)]
		if _, err := io.ReadFull(file, chunk); err != nil {
			return contentKey{}, err
		}
		sum := sha256.Sum256(chunk)
		all.Write(sum[:])
	}
	return contentKey(all.Sum(nil)), nil
}

// placeLocalFiles gives a Place to each file on disk that one of the packs has, under any name.
func placeLocalFiles(ctx context.Context, files []*File, packs openPacks, known Known) error {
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

	var taken atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for range min(runtime.GOMAXPROCS(0), len(unknown)) {
		group.Go(func() error {
			buffer := make([]byte, chunkSize)
			for i := int(taken.Add(1)) - 1; i < len(unknown) && ctx.Err() == nil; i = int(taken.Add(1)) - 1 {
				if f := unknown[i]; sizes[f.Size] {
					key, err := keyOfFile(f, buffer)
					if err != nil {
						return err
					}
					f.Place = stored[key]
				}
			}
			return context.Cause(ctx)
		})
	}
	return group.Wait()
}
