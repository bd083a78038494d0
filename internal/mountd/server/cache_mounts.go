package server

import (
	"cmp"
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"slices"
	"sync/atomic"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// cacheMount is a lazy cache mount that is being served.
type cacheMount struct {
	*writable.Filesystem
	files  storedmount.LazyFiles
	packs  []*fetch.Reader
	misses atomic.Int64
}

func (srv *server) mountCache(ctx context.Context, request protocol.CacheMountRequest) error {
	var packs []*openLayer
	for _, l := range request.Stored.Layers() {
		packs = append(packs, srv.layers.layer(ctx, l))
	}
	tree, err := treeOf(request)
	if err != nil {
		return err
	}
	m := &cacheMount{files: request.Files}
	var chunks [][]index.Chunk
	for _, pack := range packs {
		if err := pack.wait(ctx); err != nil {
			return layer.Classify(pack.key.Blob, err)
		}
		m.packs, chunks = append(m.packs, pack.Chunks().Reader), append(chunks, pack.Chunks().Index.Chunks)
		pack.used.Store(true)
	}
	if err := cmp.Or(tree.Resolve(chunks), fs.CheckOwners(tree.Owners()), makeMountPoint(request.Dir)); err != nil {
		return err
	}
	options := writable.Options{
		Packs: m.packs, LocalPath: request.Files.Data(), IsWarmer: srv.isWarmer,
		OnReadError: func(cause error) { srv.reportReadFailure(request.Dir, layer.Classify("", cause)) },
	}
	if !slices.ContainsFunc(request.Stored.Packs, func(p storedmount.Pack) bool { return p.Profile != "" }) {
		options.OnMiss = m.guessAfterMisses(tree.SmallFileChunks(chunks))
	}
	if m.Filesystem, err = writable.Mount(request.Dir, tree.Root, options); err != nil {
		return err
	}
	for _, pack := range packs {
		srv.layers.holdUntil(&pack.opening, m.Done())
	}
	srv.cacheMounts.Store(request.Dir, m)
	go func() {
		<-m.Done()
		srv.cacheMounts.CompareAndDelete(request.Dir, m)
	}()
	if request.Listing == nil {
		return nil
	}
	return srv.checkpoint(ctx, request.Dir)
}

// guessAfterMisses is for a mount without a profile. A step that has read several files will probably read many, and
// small files cost a round trip each. A step that only lists the mount fetches nothing.
func (m *cacheMount) guessAfterMisses(waves [][]byte) (onMiss func()) {
	const enoughMisses = 6
	return func() {
		if m.misses.Add(1) != enoughMisses {
			return
		}
		var plans []fetch.Plan
		for i, pack := range m.packs {
			plans = append(plans, fetch.Plan{Reader: pack, Waves: waves[i]})
		}
		fetch.Replay(plans)
	}
}

func treeOf(request protocol.CacheMountRequest) (*storedmount.Tree, error) {
	if request.Listing != nil {
		return request.Stored.Tree(request.Listing)
	}
	return request.Files.Read(request.Stored.Packs)
}

func (srv *server) cacheMountAt(dir string) (*cacheMount, error) {
	if m, ok := srv.cacheMounts.Load(dir); ok {
		return m, nil
	}
	return nil, fmt.Errorf("no cache mount is served at %s", dir)
}

func (srv *server) checkpoint(_ context.Context, dir string) error {
	m, err := srv.cacheMountAt(dir)
	if err != nil {
		return err
	}
	var listing []byte
	m.Checkpoint(func(root *writable.Inode) { listing = storedmount.Encode(root) })
	return m.files.Write(listing)
}

func (srv *server) snapshot(_ context.Context, dir string) (snapshot protocol.CacheMountSnapshot, _ error) {
	m, err := srv.cacheMountAt(dir)
	if err == nil {
		snapshot.Unfinished = m.Snapshot(func(root *writable.Inode) { snapshot.Listing = storedmount.Encode(root) })
	}
	return snapshot, err
}

func (srv *server) openChunks(_ context.Context, pack layer.Layer, w io.Writer) error {
	opened := srv.layers.findLazy(pack)
	if opened == nil {
		return fmt.Errorf("pack %s is not open", pack.Blob)
	}
	const batchSize = 4096 // gob holds a whole value in memory, on both sides
	encoder, chunks := gob.NewEncoder(w), opened.Chunks().Index.Chunks
	err := encoder.Encode(len(chunks))
	for batch := range slices.Chunk(chunks, batchSize) {
		err = cmp.Or(err, encoder.Encode(batch))
	}
	return err
}

// expected returns the pieces of files that the packs' profiles list, in the order in which they are prefetched.
func (m *cacheMount) expected() (all []fs.Expected) {
	type piece struct {
		fs.Expected
		wave  byte
		first writable.Extent
	}
	var waves [][]byte
	for _, pack := range m.packs {
		waves = append(waves, pack.Waves())
	}
	var pieces []piece
	m.Snapshot(func(root *writable.Inode) {
		for path, f := range root.Files() {
			for _, e := range f.Extents {
				if e.Pack != writable.Local && waves[e.Pack][e.Chunk] != 0 {
					pieces = append(pieces, piece{fs.Expected{Path: path, Offset: e.Offset, Size: e.Size}, waves[e.Pack][e.Chunk], e})
				}
			}
		}
	})
	slices.SortFunc(pieces, func(a, b piece) int {
		return cmp.Or(cmp.Compare(a.wave, b.wave), cmp.Compare(a.first.Pack, b.first.Pack), cmp.Compare(a.first.Chunk, b.first.Chunk))
	})
	for _, p := range pieces {
		all = append(all, p.Expected)
	}
	return all
}

func (srv *server) expectedInCacheMount(_ context.Context, dir string, w io.Writer) error {
	m, err := srv.cacheMountAt(dir)
	if err != nil {
		return err
	}
	return writeExpected(w, m.expected())
}
