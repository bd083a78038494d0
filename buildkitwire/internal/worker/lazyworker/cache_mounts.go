package lazyworker

// A cache mount that is restored from a cache is an overlay that we mount ourselves. Its upper directory is the
// directory that stock would give the step, and its lower directory is the stored mount, served by FUSE.

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/identity"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/sys/userns"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/layer"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/storedmount"
	"github.com/lazylayer/lazylayer/internal/util/overlayfs"
)

// cacheMountsDir holds nothing but mount points.
const cacheMountsDir = "cache-mounts"

// StoredMount is a stored cache mount that FUSE serves. Its methods must not be called concurrently.
type StoredMount struct {
	worker  *Worker
	stored  storedmount.Stored
	listing []byte
	dir     string
}

// PrefetchStored downloads a stored mount's indexes, and starts on the chunks that its profiles list.
func (w *Worker) PrefetchStored(ctx context.Context, stored storedmount.Stored) {
	_ = w.server.Anticipate(ctx, stored.Layers()) // ServeStored reports any error
}

// ServeStored verifies a stored mount's indexes, and mounts it.
func (w *Worker) ServeStored(ctx context.Context, stored storedmount.Stored, listing []byte) (*StoredMount, error) {
	m := &StoredMount{w, stored, listing, filepath.Join(w.root, cacheMountsDir, identity.NewID())}
	if _, err := m.serve(ctx); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (m *StoredMount) lower() string  { return m.dir + "/lower" }
func (m *StoredMount) merged() string { return m.dir + "/merged" }

func (m *StoredMount) serve(ctx context.Context) (mountclient.Instance, error) {
	return m.worker.server.MountStored(ctx, m.stored, m.listing, m.lower())
}

// Close unmounts the stored mount. All its overlays must be unmounted first.
func (m *StoredMount) Close() error {
	if err := m.worker.server.Unmount(m.lower()); err != nil {
		return err
	}
	return os.RemoveAll(m.dir)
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

// Overlay is the writable view of a StoredMount that steps get.
type Overlay struct {
	// Dir is the overlay's mount point.
	Dir string

	of      *StoredMount
	work    string
	server  mountclient.Instance
	failure atomic.Pointer[layer.Error]
	stop    func()
}

// OverlayXattrPrefix returns the prefix of the extended attributes that overlayfs keeps in an upper directory.
func OverlayXattrPrefix() string {
	return overlayfs.Prefix(userns.RunningInUserNS())
}

// workDirOf returns the work directory that the snapshotter creates beside each upper directory.
func workDirOf(upper string) string { return filepath.Dir(upper) + "/work" }

// Overlay mounts upper on top of the stored mount. ctx belongs to the first step that needs the overlay.
func (m *StoredMount) Overlay(ctx context.Context, upper string) (*Overlay, error) {
	server, err := m.serve(ctx)
	if err != nil {
		return nil, err
	}
	o := &Overlay{Dir: m.merged(), of: m, work: workDirOf(upper), server: server}
	options := []string{"lowerdir=" + m.lower(), "upperdir=" + upper, "workdir=" + o.work}
	options = append(options, "index=off", "metacopy=off", "redirect_dir=nofollow")
	if userns.RunningInUserNS() {
		options = append(options, "userxattr")
	}
	if s := stepOf(ctx); s == nil || !s.is32Bit.Load() {
		options = append(options, oneDeviceOption)
	}
	if err := os.MkdirAll(o.Dir, 0o700); err != nil {
		return nil, err
	}
	// A compiler touches each cache entry that it uses, which copies the file up. Without volatile, overlayfs would
	// sync every such copy.
	if err := mount.All(asVolatile([]mount.Mount{{Type: "overlay", Source: "overlay", Options: options}}), o.Dir); err != nil {
		return nil, err
	}
	w := m.worker
	stopWatching := w.server.Watch([]string{m.lower()}, func(cause *layer.Error) { o.failure.CompareAndSwap(nil, cause) })
	stopWarming := w.server.Warm(o.Dir, []string{m.lower()})
	w.overlays.Store(o.Dir, o)
	o.stop = func() {
		w.overlays.Delete(o.Dir)
		stopWarming()
		stopWatching()
	}
	return o, nil
}

// Failure returns why a read under the overlay has failed, or nil if none has.
func (o *Overlay) Failure() error {
	if death := o.server.Check(); death != nil {
		return death
	} else if cause := o.failure.Load(); cause != nil {
		return cause
	}
	return nil
}

// Unmount unmounts the overlay, and also returns its Failure.
func (o *Overlay) Unmount() error {
	failure := o.Failure()
	o.stop()
	if err := errors.Join(failure, os.NewSyscallError("unmount", unix.Unmount(o.Dir, unix.MNT_DETACH))); err != nil {
		return err
	}
	return os.RemoveAll(o.work + "/work")
}
