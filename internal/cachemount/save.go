package cachemount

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

	"github.com/lazylayer/lazylayer/fetch"
)

// ErrTooLarge is the fault of a mount that is past its cap, and may not lose single files.
var ErrTooLarge = errors.New("it is larger than its cap")

// SaveOptions say what is stored already, and what has happened since.
type SaveOptions struct {
	// Packs may be reused, the first ones by preference. They include all that the tree names.
	Packs   []Pack
	Sources Sources
	Known   Known
	Hashes  Hashes
	// Recorded has what steps have read of the packs that were mounted.
	Recorded map[digest.Digest]fetch.Profile
	// RecordedAt counts as the time of those reads. Some of them are only inferred, so it should be before the steps' writes.
	RecordedAt time.Time
	// Since is when steps began to use the files on disk.
	Since time.Time

	// MaxSize caps the sum of the files' sizes. With MayTrim, those that were used least recently are left out.
	MaxSize int64
	MayTrim bool
	// Salt gives a new pack another digest than the same files had before. A store keeps a corrupt blob that it has already.
	Salt time.Time
	// Scratch is empty, and takes the new pack.
	Scratch *os.File
}

// Saved is a new state of a mount. It lacks a name and its times.
type Saved struct {
	Stored
	// New has the blobs that were made for it.
	New   map[digest.Digest]io.ReaderAt
	Known Known
	// Trimmed counts the files that were left out.
	Trimmed int
}

// Save stores a tree from [Scan], and changes it on the way.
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
	return saved, saved.addListing(root)
}

// sortByPlace tells each pack its live files, and returns the contents that are in none.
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

// writePack also moves the files to their new places.
func writePack(ctx context.Context, merged openPacks, fresh [][]*File, uses fileWaves, options SaveOptions) (Pack, error) {
	w := packWriter{header: tar.Header{Mode: 0o600, ModTime: options.Salt.Truncate(time.Second)}, buffer: make([]byte, chunkSize)}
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

func (s *Saved) addListing(root *File) error {
	s.Files, s.Size = root.Usage()
	text := encodeListing(root, s.Packs)
	if len(text) > maxListingBytes/2 {
		return fmt.Errorf("its listing has %d bytes, and the limit is %d", len(text), maxListingBytes/2)
	}
	blob, stored, err := newDocument("listing", text)
	s.Listing, s.New[blob.Digest] = blob, bytes.NewReader(stored)
	return err
}
