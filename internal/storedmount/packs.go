package storedmount

// This file decides which packs a new state of a cache mount keeps, and writes the pack that the new state adds.

import (
	"archive/tar"
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
)

const (
	// fileOverhead is added to each file's size for its headers, so that many small files still count for something.
	fileOverhead = 512
	// toleratedDeadBytes is how many unused bytes any pack may hold, so that a small pack is not uploaded again
	// just to drop a few files.
	toleratedDeadBytes = 1 << 20
)

// openPack is a pack of an earlier state, with its verified index.
type openPack struct {
	Pack
	index *index.Index
	// live has the files of the new tree whose contents are in this pack, by their number in the pack.
	live       map[int][]*File
	liveWeight int64
}

type openPacks []*openPack

// openAll opens the indexes of packs. It leaves out the packs that cannot be opened, and returns the error for each.
func openAll(ctx context.Context, packs []Pack, sources Sources) (opened openPacks, failures map[digest.Digest]error) {
	for _, pack := range packs {
		if opened.find(pack.Digest) == nil {
			opened = append(opened, &openPack{Pack: pack, live: map[int][]*File{}})
		}
	}
	errs := make([]error, len(opened))
	var group sync.WaitGroup
	for i, p := range opened {
		group.Go(func() { p.index, errs[i] = index.Open(fetch.ReaderAt(ctx, sources(p.Digest)), p.Layer().Index) })
	}
	group.Wait()
	failures = map[digest.Digest]error{}
	for i, p := range opened {
		failures[p.Digest] = errs[i]
	}
	return slices.DeleteFunc(opened, func(p *openPack) bool { return failures[p.Digest] != nil }), failures
}

func (all openPacks) find(blob digest.Digest) *openPack {
	if i := slices.IndexFunc(all, func(p *openPack) bool { return p.Digest == blob }); i >= 0 {
		return all[i]
	}
	return nil
}

// holds reports whether a pack's entries have a regular file of f's size at f's place.
func holds(entries []index.Entry, f *File) bool {
	return f.Place.Number < len(entries) && entries[f.Place.Number].Type == tar.TypeReg && entries[f.Place.Number].Size == f.Size
}

func (p *openPack) addLive(f *File) {
	p.live[f.Place.Number] = append(p.live[f.Place.Number], f)
	if len(p.live[f.Place.Number]) == 1 {
		p.liveWeight += f.Size + fileOverhead
	}
}

func (p *openPack) isMostlyDead() bool {
	dead := -p.liveWeight
	for i := range p.index.Entries {
		dead += p.index.Entries[i].Size + fileOverhead
	}
	return dead > max(p.liveWeight, toleratedDeadBytes)
}

// choose decides which packs are kept, and which have their live files merged into the new pack. newWeight is
// the weight of the new pack before any merging.
//
// A pack that is mostly dead is merged. If there are too many packs, the smallest are merged, and so is every
// pack that is no larger than the new pack has become. So each time a file is uploaded again for that reason,
// its pack at least doubles in size.
func (all openPacks) choose(newWeight int64) (kept, merged openPacks) {
	for _, p := range all {
		switch {
		case len(p.live) == 0:
		case p.isMostlyDead():
			merged, newWeight = append(merged, p), newWeight+p.liveWeight
		default:
			kept = append(kept, p)
		}
	}
	if len(kept)+int(min(newWeight, 1)) <= maxPacks {
		return kept, merged
	}
	byWeight := func(a, b *openPack) int { return cmp.Compare(a.liveWeight, b.liveWeight) }
	for _, p := range slices.SortedStableFunc(slices.Values(kept), byWeight) {
		if len(kept) < maxPacks && p.liveWeight > newWeight {
			break
		}
		kept = slices.DeleteFunc(kept, func(other *openPack) bool { return other == p })
		merged, newWeight = append(merged, p), newWeight+p.liveWeight
	}
	return kept, merged
}

// packWriter adds contents to a new pack.
type packWriter struct {
	archive *tar.Writer
	header  tar.Header
	buffer  []byte
	// files lists, for each content in the new pack, the files that share that content. The files still have
	// their old places.
	files [][]*File
}

func (w *packWriter) add(files []*File, content io.Reader) error {
	w.header.Name, w.header.Size = strconv.Itoa(len(w.files)), files[0].Size
	w.files = append(w.files, files)
	if err := w.archive.WriteHeader(&w.header); err != nil {
		return err
	}
	_, err := io.CopyBuffer(w.archive, struct{ io.Reader }{content}, w.buffer) // a file's WriteTo would allocate each time
	return err
}

func (w *packWriter) addLocal(ctx context.Context, files []*File) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	file, err := openWithoutAtime(files[slices.IndexFunc(files, isLocal)].local.path)
	if err != nil {
		return err
	}
	defer file.Close()
	return w.add(files, file)
}

func isLocal(f *File) bool { return f.local != nil }

// addLiveFilesOf copies the live files of p into the new pack. It downloads p only if one of the files is not on disk.
func (w *packWriter) addLiveFilesOf(ctx context.Context, p *openPack, sources Sources) error {
	areLocal := true
	for _, files := range p.live {
		areLocal = areLocal && slices.ContainsFunc(files, isLocal)
	}
	if areLocal {
		for number := range p.index.Entries {
			if files := p.live[number]; files != nil {
				if err := w.addLocal(ctx, files); err != nil {
					return err
				}
			}
		}
		return nil
	}
	before := len(w.files)
	err := readPack(ctx, p.Blob, sources, func(number int, size int64, content io.Reader) error {
		if files := p.live[number]; files != nil && files[0].Size == size {
			return w.add(files, content)
		}
		return nil
	})
	if err == nil && len(w.files)-before != len(p.live) {
		return fmt.Errorf("pack %s is %w: its index disagrees with its tar", p.Digest, index.ErrCorrupt)
	}
	return err
}
