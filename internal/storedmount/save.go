package storedmount

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/index"
)

// ErrTooLarge means that a cache mount exceeds its size limit, and that dropping individual files is not allowed.
var ErrTooLarge = errors.New("it is larger than its cap")

// SaveOptions says what is already stored, and what has happened since.
type SaveOptions struct {
	// Packs lists the packs that may be reused, the preferred ones first. It must include every pack that the
	// tree refers to.
	Packs   []Pack
	Sources Sources
	Known   Known
	Hashes  Hashes
	// Recorded has what [fetch.ReadsSince] reports for each mounted pack.
	Recorded map[digest.Digest][]byte
	// RecordedAt is used as the time of the recorded reads. Some of those reads are only inferred, so it should
	// be earlier than the steps' writes.
	RecordedAt time.Time
	// Since is when steps began to use the files on disk.
	Since time.Time

	// Inputs is the encoded record of what the mount's steps saw, if there is one.
	Inputs []byte

	// MaxSize limits the total size of the files. With MayTrim, the least recently used files are left out to fit.
	MaxSize int64
	MayTrim bool
	// Salt gives a new pack a different digest than the same files had before. Otherwise a store that has a
	// corrupt blob with that digest would keep it.
	Salt time.Time
	// Scratch is an empty file that receives the new pack.
	Scratch *os.File
}

// Saved is a new state of a mount. Its name and times are not set.
type Saved struct {
	Stored
	// New has the blobs that were created for this state.
	New   map[digest.Digest]io.ReaderAt
	Known Known
	// Trimmed counts the files that were left out.
	Trimmed int
}

// Save stores a tree from [Scan]. It modifies the tree.
func Save(ctx context.Context, root *File, options SaveOptions) (saved Saved, err error) {
	if _, size := root.Usage(); size > options.MaxSize && !options.MayTrim {
		return saved, ErrTooLarge
	}
	packs, failures := openAll(ctx, options.Packs, options.Sources)
	files := root.withContent()
	if err := placeLocalFiles(ctx, files, packs, options.Known, options.Hashes); err != nil {
		return saved, err
	}
	for _, f := range files {
		if p := packs.find(f.Place.Pack); p == nil && f.local == nil {
			return saved, fmt.Errorf("pack %s: %w", f.Place.Pack, cmp.Or(failures[f.Place.Pack], errors.New("it is not listed")))
		} else if p != nil && !holds(p.index.Entries, f) {
			return saved, errNotInPack(p.Blob)
		}
	}
	uses := wavesOf(files, packs, options.Recorded, options.RecordedAt)
	if _, size := root.Usage(); size > options.MaxSize {
		saved.Trimmed = trim(root, options.MaxSize)
		files = root.withContent()
	}
	uses.guess(files, options.Since)

	fresh, weight := sortByPlace(files, packs)
	sortForReading(fresh)
	kept, merged := packs.choose(weight)
	for _, p := range kept {
		p.Profile = uses.profileOfKept(p)
		saved.Packs = append(saved.Packs, p.Pack)
	}
	saved.New = map[digest.Digest]io.ReaderAt{}
	if len(merged)+len(fresh) > 0 {
		pack, err := writePack(ctx, merged, fresh, uses, options)
		if err != nil {
			return saved, err
		}
		saved.Packs, saved.New[pack.Digest] = append(saved.Packs, pack), options.Scratch
	}
	saved.Known = Known{}
	for _, f := range files {
		if f.local != nil {
			saved.Known.add(f.local.stamp, f.Place)
		}
	}
	saved.Files, saved.Size = root.Usage()
	listing, stored, err := NewListing(root, saved.Packs, options.Inputs)
	saved.Listing, saved.New[listing.Digest] = listing, bytes.NewReader(stored)
	return saved, err
}

// sortByPlace adds each file to the live files of its pack. It returns the files that are in no pack, grouped
// by hard link, and their total weight.
func sortByPlace(files []*File, packs openPacks) (fresh [][]*File, weight int64) {
	byLink := map[uint32]int{}
	for _, f := range files {
		if p := packs.find(f.Place.Pack); p != nil {
			p.addLive(f)
		} else if i, ok := byLink[f.Link]; ok && f.Link != 0 {
			fresh[i] = append(fresh[i], f)
		} else {
			byLink[f.Link] = len(fresh)
			fresh, weight = append(fresh, []*File{f}), weight+f.Size+fileOverhead
		}
	}
	return fresh, weight
}

// writePack writes the new pack, and updates the Place of each file in it.
func writePack(ctx context.Context, merged openPacks, fresh [][]*File, uses fileWaves, options SaveOptions) (Pack, error) {
	header := tar.Header{Mode: 0o600, ModTime: options.Salt.Truncate(time.Second)}
	w := packWriter{header: header, buffer: make([]byte, index.ChunkSize)}
	blob, ref, err := writeBlob(options.Scratch, func(archive *tar.Writer) (err error) {
		w.archive = archive
		for i := 0; err == nil && i < len(merged); i++ {
			err = w.addLiveFilesOf(ctx, merged[i], options.Sources)
		}
		for i := 0; err == nil && i < len(fresh); i++ {
			err = w.addLocal(ctx, fresh[i])
		}
		return err
	})
	for number, files := range w.files {
		for _, f := range files {
			f.Place = Place{blob.Digest, number}
		}
	}
	return Pack{Blob: blob, TOCDigest: ref.TOCDigest, TailSize: ref.TailSize, Profile: uses.profileOfNew(w.files)}, err
}
