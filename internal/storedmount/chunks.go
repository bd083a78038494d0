package storedmount

// This file reads from packs.

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"syscall"

	"github.com/containerd/errdefs"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// IsDamage reports whether a failure to read a mount is the stored mount's fault. It is not if this machine, or the
// way from here to the cache, has failed.
func IsDamage(cause error) bool {
	if errors.Is(cause, context.Canceled) {
		return false
	}
	switch failure := layer.Classify("", cause); failure.Fault {
	case layer.Unavailable:
		return failure.HTTPStatus == http.StatusNotFound || errdefs.IsNotFound(cause)
	case layer.Other:
		return !errors.As(cause, new(syscall.Errno))
	default:
		return failure.Fault != layer.ServerEnded
	}
}

// openPack is a pack with its verified index.
type openPack struct {
	Pack
	source fetch.Source
	// chunks is nil if the index cannot be read, and failure then says why.
	chunks  []index.Chunk
	failure error
	// live has the tree's extents in this pack, in the pack's order.
	live []liveExtent
}

type liveExtent struct {
	*writable.Extent
	file *writable.Inode
}

// openPacks opens the indexes of the tree's packs, and resolves the tree.
func (t *Tree) openPacks(ctx context.Context, sources Sources) ([]*openPack, error) {
	const parallelIndexes = 8
	packs, chunks := make([]*openPack, len(t.Packs)), make([][]index.Chunk, len(t.Packs))
	var group errgroup.Group
	group.SetLimit(parallelIndexes)
	for i, pack := range t.Packs {
		p := &openPack{Pack: pack, source: sources(pack.Digest)}
		packs[i] = p
		group.Go(func() error {
			if t.OpenChunks != nil {
				p.chunks = t.OpenChunks(pack)
			}
			if p.chunks == nil {
				p.fetchIndex(ctx)
			}
			chunks[i] = p.chunks
			return context.Cause(ctx)
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return packs, t.Resolve(chunks)
}

func (p *openPack) fetchIndex(ctx context.Context) {
	opened, err := index.Open(fetch.ReaderAt(ctx, p.source), p.Layer().Index)
	if err != nil {
		p.failure = fmt.Errorf("pack %s: %w", p.Digest, err)
		return
	}
	p.chunks = opened.Chunks
}

// Chunks returns the chunks of each pack, and resolves the tree.
func (t *Tree) Chunks(ctx context.Context, sources Sources) (chunks [][]index.Chunk, _ error) {
	packs, err := t.openPacks(ctx, sources)
	for _, p := range packs {
		chunks, err = append(chunks, p.chunks), cmp.Or(err, p.failure)
	}
	return chunks, err
}

// findLive lists the stored extents of the files with their packs.
func (t *Tree) findLive(packs []*openPack) {
	for _, p := range packs {
		p.live = nil
	}
	for f := range t.Root.Inodes() {
		for i, e := range f.Extents {
			if isStored(e) && int(e.Pack) < len(packs) {
				packs[e.Pack].live = append(packs[e.Pack].live, liveExtent{&f.Extents[i], f})
			}
		}
	}
	for _, p := range packs {
		slices.SortFunc(p.live, compareByPlace)
	}
}

// readLive passes some of the pack's live extents to each, with their verified bytes, in order. It passes nil for an
// extent that is damaged, and then returns the cause.
func (p *openPack) readLive(ctx context.Context, live []liveExtent, each func(liveExtent, []byte) error) (damage, _ error) {
	const maxGap = 1 << 20
	for damage = p.failure; len(live) > 0 && p.chunks != nil; {
		count, last := 1, &p.chunks[live[0].Chunk]
		for ; count < len(live) && p.chunks[live[count].Chunk].BlobOffset-blobEnd(last) <= maxGap; count++ {
			last = &p.chunks[live[count].Chunk]
		}
		start := p.chunks[live[0].Chunk].BlobOffset
		body, err := p.source.ReadRange(ctx, start, blobEnd(last)-start)
		if err != nil {
			damage = fmt.Errorf("pack %s: %w", p.Digest, err)
			break
		}
		found, err := p.decodeRun(bufio.NewReaderSize(body, 64<<10), start, live[:count], each)
		if err := errors.Join(err, body.Close(), context.Cause(ctx)); err != nil {
			return nil, err
		} else if found != nil {
			damage = found
		}
		live = live[count:]
	}
	if damage != nil && !IsDamage(damage) {
		return nil, damage
	}
	for _, e := range live {
		if err := each(e, nil); err != nil {
			return nil, err
		}
	}
	return damage, nil
}

func blobEnd(c *index.Chunk) int64 { return c.BlobOffset + int64(c.BlobLength) }

func (p *openPack) decodeRun(body *bufio.Reader, position int64, live []liveExtent, each func(liveExtent, []byte) error) (
	damage, _ error,
) {
	var frame, data []byte
	scratch := make([]byte, 2*index.ChunkSize)
	for _, e := range live {
		if chunk := &p.chunks[e.Chunk]; chunk.BlobOffset >= position { // not the one that was decoded last
			frame = slices.Grow(frame[:0], int(chunk.BlobLength))[:chunk.BlobLength]
			_, err := body.Discard(int(chunk.BlobOffset - position))
			if err == nil {
				_, err = io.ReadFull(body, frame)
			}
			if err != nil {
				return nil, fmt.Errorf("pack %s: %w", p.Digest, err)
			}
			position = blobEnd(chunk)
			if data, err = chunk.Decode(frame, scratch); err != nil {
				damage = fmt.Errorf("pack %s: %w", p.Digest, err)
			}
		}
		var piece []byte
		if data != nil {
			piece = data[e.At:][:e.Size]
		}
		if err := each(e, piece); err != nil {
			return nil, err
		}
	}
	return damage, nil
}

// Copy writes the content of one of the tree's regular files to dest. It fetches no other file's chunks.
func (t *Tree) Copy(ctx context.Context, dest io.Writer, f *writable.Inode, sources Sources) error {
	only := Tree{Root: f, Packs: t.Packs, isByEntry: t.isByEntry}
	packs, err := only.openPacks(ctx, sources)
	var written int64
	fillHole := func(end int64) error {
		_, err := io.CopyN(dest, zeros{}, end-written)
		return err
	}
	for rest := f.Extents; err == nil && len(rest) > 0; {
		var run []liveExtent
		for len(run) == 0 || len(run) < len(rest) && rest[len(run)].Pack == rest[0].Pack &&
			rest[len(run)].Chunk >= rest[len(run)-1].Chunk {
			run = append(run, liveExtent{&rest[len(run)], f})
		}
		_, err = packs[rest[0].Pack].readLive(ctx, run, func(e liveExtent, data []byte) error {
			if data == nil {
				return fmt.Errorf("pack %s is missing or %w", t.Packs[e.Pack].Digest, index.ErrCorrupt)
			} else if err := fillHole(e.Offset); err != nil {
				return err
			}
			written = e.End()
			_, err := dest.Write(data)
			return err
		})
		rest = rest[len(run):]
	}
	if err != nil {
		return err
	}
	return fillHole(f.Size)
}

type zeros struct{}

func (zeros) Read(dest []byte) (int, error) {
	clear(dest)
	return len(dest), nil
}
