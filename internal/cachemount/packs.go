package cachemount

// Which packs a new state keeps, and the one that it adds.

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
	// fileOverhead counts for a file's headers, so that many small ones weigh something.
	fileOverhead = 512
	// toleratedDeadBytes spares a small pack from being sent again for the sake of a few files.
	toleratedDeadBytes = 1 << 20
)

// openPack is one of an earlier state, with its verified index.
type openPack struct {
	Pack
	index *index.Index
	// live has the files that are in it, by number.
	live       map[int][]*File
	liveWeight int64
}

type openPacks []*openPack

// openAll leaves out those that cannot be had, and says why for each.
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

// holds reports whether a listing is right about a file.
func holds(entries []index.Entry, f *File) bool {
	return f.Place.Number < len(entries) && entries[f.Place.Number].Type == tar.TypeReg && entries[f.Place.Number].Size == f.Size
}

func (p *openPack) addLive(f *File) {
	if p.live[f.Place.Number] = append(p.live[f.Place.Number], f); len(p.live[f.Place.Number]) == 1 {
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

// choose says which packs stay, and which hand their live files to the new one, which has newWeight without them.
//
// A pack that is mostly dead goes. When there are too many, the smallest go, and with them each that is no
// larger than what has been gathered. A file thus at least doubles its pack whenever it is sent for that reason.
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
	for _, p := range slices.SortedStableFunc(slices.Values(kept), func(a, b *openPack) int { return cmp.Compare(a.liveWeight, b.liveWeight) }) {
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
	// files has those that share each content, by its number. They still have their old places.
	files [][]*File
}

func (w *packWriter) add(files []*File, content io.Reader) error {
	w.header.Name, w.header.Size = strconv.Itoa(len(w.files)), files[0].Size
	w.files = append(w.files, files)
	if err := w.archive.WriteHeader(&w.header); err != nil {
		return err
	}
	_, err := io.CopyBuffer(w.archive, struct{ io.Reader }{content}, w.buffer) // a file's own WriteTo would allocate for each
	return err
}

func (w *packWriter) addLocal(ctx context.Context, files []*File) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	file, err := openUnseen(files[slices.IndexFunc(files, isLocal)].local.path)
	if err != nil {
		return err
	}
	defer file.Close()
	return w.add(files, file)
}

func isLocal(f *File) bool { return f.local != nil }

// addLiveFilesOf reads the pack only if one of them is not on disk.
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
