package lazyworker

// A cache mount that is restored lazily is a writable filesystem of the FUSE server's. Steps get a bind mount of it.

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/moby/buildkit/identity"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/sys/userns"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/storedmount"
	"github.com/lazylayer/lazylayer/internal/util/overlayfs"
)

// cacheMountsDir holds nothing but mount points.
const cacheMountsDir = "cache-mounts"

// CacheMount is a lazy cache mount that FUSE serves. Its methods must not be called concurrently.
type CacheMount struct {
	// Dir is the mount point.
	Dir string
	// Since is when it was first mounted.
	Since time.Time

	worker   *Worker
	stored   storedmount.Stored
	files    storedmount.LazyFiles
	server   mountclient.Instance
	isWarmed bool
	failure  atomic.Pointer[layer.Error]
	stop     func() // set from Begin to End
}

// PrefetchStored downloads a stored mount's indexes, and starts on the chunks that its profiles list.
func (w *Worker) PrefetchStored(ctx context.Context, stored storedmount.Stored) {
	_ = w.server.Anticipate(ctx, stored.Layers()) // ServeCacheMount reports any error
}

// ServeCacheMount verifies a stored mount's indexes, and mounts it. With the blob of a listing, it starts from that.
// With nil, it goes on from what files holds.
func (w *Worker) ServeCacheMount(ctx context.Context, stored storedmount.Stored, listing []byte, files storedmount.LazyFiles) (
	*CacheMount, error,
) {
	dir := filepath.Join(w.root, cacheMountsDir, identity.NewID())
	m := &CacheMount{Dir: dir, Since: time.Now(), worker: w, stored: stored, files: files}
	if err := m.serve(ctx, listing); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (m *CacheMount) serve(ctx context.Context, listing []byte) (err error) {
	request := protocol.CacheMountRequest{Stored: m.stored, Listing: listing, Files: m.files, Dir: m.Dir}
	m.server, err = m.worker.server.MountCache(ctx, request)
	return err
}

// Close unmounts it. No step may be using it.
func (m *CacheMount) Close() error {
	if err := m.worker.server.Unmount(m.Dir); err != nil {
		return err
	}
	return os.RemoveAll(m.Dir)
}

// Begin must be called before steps get the mount, and End once the last of them has ended.
func (m *CacheMount) Begin(ctx context.Context) error {
	if err := m.serve(ctx, nil); err != nil { // again, if the server has been replaced
		return err
	}
	w, stopWarming := m.worker, func() {}
	stopWatching := w.server.Watch([]string{m.Dir}, func(cause *layer.Error) { m.failure.CompareAndSwap(nil, cause) })
	if !m.isWarmed {
		stopWarming, m.isWarmed = w.server.WarmCacheMount(m.Dir), true
	}
	w.cacheMounts.Store(m.Dir, m)
	m.stop = func() {
		w.cacheMounts.Delete(m.Dir)
		stopWarming()
		stopWatching()
	}
	return nil
}

// Failure returns why a read has failed since Begin, or nil.
func (m *CacheMount) Failure() error {
	if m.stop == nil {
		return nil
	} else if cause := cmp.Or(m.server.Check(), m.failure.Load()); cause != nil {
		return cause
	}
	return nil
}

// End writes the mount's listing to its files, unless there is a Failure to return.
func (m *CacheMount) End(ctx context.Context) error {
	err := m.Failure()
	m.stop()
	m.stop = nil
	if err == nil {
		err = m.server.Checkpoint(ctx, m.Dir)
	}
	return err
}

// Snapshot returns the tree while steps are using it, without the files that they are writing to. It also counts those.
func (m *CacheMount) Snapshot(ctx context.Context) (_ *storedmount.Tree, unfinished int, _ error) {
	snapshot, err := m.server.Snapshot(ctx, m.Dir)
	if err := cmp.Or(m.Failure(), err); err != nil {
		return nil, 0, err
	}
	tree, err := storedmount.Decode(snapshot.Listing, m.stored.Packs)
	return tree, snapshot.Unfinished, err
}

// OpenChunks saves fetching the index of a pack that the FUSE server has open. It returns nil for any other.
func (w *Worker) OpenChunks(ctx context.Context, pack storedmount.Pack) []index.Chunk {
	return w.server.OpenChunks(ctx, pack.Layer())
}

// CheckRoomFor refuses a stored mount that the disk or the GC policy has no room to extract.
func (w *Worker) CheckRoomFor(ctx context.Context, stored storedmount.Stored) error {
	const blockSize = 4096
	growth := stored.Size + int64(stored.Files)*blockSize
	for _, pack := range stored.Packs {
		growth += pack.Size
	}
	return w.localCopies.CheckRoom(ctx, growth)
}

// FetchStored downloads a stored mount's packs into the chunk cache, if there is room. If it is interrupted, the chunks
// downloaded so far are kept.
func (w *Worker) FetchStored(ctx context.Context, stored storedmount.Stored) error {
	err := w.CheckRoomFor(ctx, stored)
	for i := 0; err == nil && i < len(stored.Packs); i++ {
		err = w.server.FetchRemaining(ctx, stored.Packs[i].Layer())
	}
	return err
}

// DropChunks removes a stored mount's chunks as soon as nothing uses them.
func (w *Worker) DropChunks(ctx context.Context, stored storedmount.Stored) {
	if err := w.server.Drop(ctx, stored.Layers()); err != nil {
		bklog.G(ctx).Warnf("dropping the chunks of cache mount %s: %v", stored.Name, err)
	}
}

// OverlayXattrPrefix returns the prefix of the extended attributes that overlayfs keeps in an upper directory.
func OverlayXattrPrefix() string {
	return overlayfs.Prefix(userns.RunningInUserNS())
}
