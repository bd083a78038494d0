// Package unpack extracts all layers of a chain in parallel, for a daemon without FUSE.
//
// BuildKit extracts one layer after another, since each may depend on the layers below. But only a layer's
// directories and whiteouts have that dependency. So containerd unpacks each layer's other entries into a separate
// staging directory while the blob is downloaded. When BuildKit extracts the layer, containerd applies the remaining
// entries, and the staged files are moved in. If the result might differ, the layer is extracted as in stock.
package unpack

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/cache/metadata"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/worker/base"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/util/growing"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// InParallel changes a worker's options so that it extracts layers in parallel. The worker must use the overlayfs
// snapshotter.
func InParallel(options *base.WorkerOpt, stateDir string) (stop func() error, err error) {
	u := &unpacker{
		dir: filepath.Join(stateDir, "lazylayer-unpack"), store: options.ContentStore, records: options.MetadataStore,
		workerDir: options.Root,
		slots:     semaphore.NewWeighted(int64(max(runtime.NumCPU(), 8))),
	}
	if err := errors.Join(os.RemoveAll(u.dir), os.Mkdir(u.dir, 0o700)); err != nil {
		return nil, err
	}
	options.ContentStore.Store = followedStore{options.ContentStore.Store, u}
	options.Snapshotter, options.Applier = watchingSnapshotter{options.Snapshotter, u}, applier{options.Applier, u}
	return func() error {
		_ = os.RemoveAll(u.dir) // on failure, the next start removes it
		return nil
	}, nil
}

type unpacker struct {
	dir, workerDir string
	store          content.Store
	records        *metadata.Store
	slots          *semaphore.Weighted
	jobs           syncmap.Map[jobKey, *job]
	awaited        syncmap.Map[digest.Digest, chan *growing.File] // the blobs that jobs wait for, until the download starts
}

// jobKey identifies a job by blob and target snapshot, because several snapshots can have the same blob.
type jobKey struct {
	snapshot string
	blob     digest.Digest
}

type job struct {
	done   chan struct{}
	staged *staged
	err    error

	// claimed is set by whoever takes ownership of dir and must remove it: either Apply, or the cleanup at the end of
	// the extraction.
	claimed atomic.Bool
	dir     string
}

// discard waits for the job to end, and removes its directory.
func (j *job) discard() {
	<-j.done
	_ = os.RemoveAll(j.dir) // on failure, the next start removes it
}

type watchingSnapshotter struct {
	bksnapshot.Snapshotter
	unpacker *unpacker
}

// Stat starts staging a layer when BuildKit asks for its missing snapshot. This call is the only sign that BuildKit
// is about to extract a whole chain: BuildKit asks for a snapshot whose blob is not stored only when it is going to
// create that snapshot. See compat's TestAssumeAWholeChainIsAskedAfterBeforeItsDownloads.
func (s watchingSnapshotter) Stat(ctx context.Context, name string) (snapshots.Info, error) {
	info, err := s.Snapshotter.Stat(ctx, name)
	if errdefs.IsNotFound(err) && ctx.Done() != nil {
		known, _ := compat.RecordsOf(ctx, s.unpacker.records, name) // on error, the layer is extracted as in stock
		for _, record := range known {
			if !record.IsWindows && record.Layer.Digest != "" && !s.unpacker.isStored(ctx, record.Layer.Digest) {
				s.unpacker.begin(ctx, jobKey{name, record.Layer.Digest})
			}
		}
	}
	return info, err
}

func (u *unpacker) isStored(ctx context.Context, blob digest.Digest) bool {
	_, err := u.store.Info(ctx, blob)
	return err == nil
}

// begin starts staging a layer. The job is discarded when ctx ends, unless Apply has claimed it.
func (u *unpacker) begin(ctx context.Context, key jobKey) {
	j := &job{done: make(chan struct{})}
	if _, known := u.jobs.LoadOrStore(key, j); known {
		return
	}
	begun := make(chan *growing.File, 1)
	u.awaited.Store(key.blob, begun)
	go func() {
		j.dir, j.err = os.MkdirTemp(u.dir, "")
		if j.err == nil {
			j.staged, j.err = u.stageBlob(ctx, key.blob, begun, j.dir)
		}
		u.awaited.CompareAndDelete(key.blob, begun)
		close(j.done)
		<-ctx.Done()
		u.jobs.Delete(key)
		if !j.claimed.Swap(true) {
			j.discard()
		}
	}()
}

// claim takes ownership of a job for the blob, or returns nil. Any job for the blob works, because staging does not
// depend on the layers below.
func (u *unpacker) claim(blob digest.Digest) *job {
	for key, j := range u.jobs.Range {
		if key.blob == blob && !j.claimed.Swap(true) {
			return j
		}
	}
	return nil
}

func (u *unpacker) stageBlob(ctx context.Context, blob digest.Digest, begun <-chan *growing.File, dir string) (*staged, error) {
	compressed, err := u.await(ctx, blob, begun)
	if err != nil {
		return nil, err
	}
	defer compressed.Close()
	defer context.AfterFunc(ctx, func() { _ = compressed.Close() })()
	if err := u.slots.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer u.slots.Release(1)
	archive := index.Decompress(compressed)
	defer archive.Close()
	return stage(ctx, archive, dir)
}

// await returns a reader that follows the blob's download. If the download started too early to be followed, await
// waits until the blob is stored.
func (u *unpacker) await(ctx context.Context, blob digest.Digest, begun <-chan *growing.File) (io.ReadCloser, error) {
	for ticks := time.Tick(50 * time.Millisecond); ; {
		select {
		case download := <-begun:
			return readCloser{download.Reader(ctx), download}, nil
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-ticks:
		}
		if stored, err := u.store.ReaderAt(ctx, ocispec.Descriptor{Digest: blob}); err == nil {
			return readCloser{content.NewReader(stored), stored}, nil
		}
	}
}

type readCloser struct {
	io.Reader
	io.Closer
}

type applier struct {
	diff.Applier
	unpacker *unpacker
}

func (a applier) Apply(
	ctx context.Context, desc ocispec.Descriptor, mounts []mount.Mount, opts ...diff.ApplyOpt,
) (ocispec.Descriptor, error) {
	j, upper := a.unpacker.claim(desc.Digest), upperDir(mounts)
	if j != nil {
		defer func() { go j.discard() }()
	}
	if j == nil || upper == "" {
		return a.Applier.Apply(ctx, desc, mounts, opts...)
	}
	<-j.done
	err := j.err
	if err == nil {
		err = j.staged.commit(ctx, mounts, upper)
	}
	if err == nil {
		bklog.G(ctx).Debugf("layer %s was unpacked beside the others", desc.Digest)
		return j.staged.tar, nil
	}
	if failure := errors.Join(context.Cause(ctx), empty(upper)); failure != nil {
		return ocispec.Descriptor{}, failure
	}
	bklog.G(ctx).Infof("layer %s is extracted in its turn: %v", desc.Digest, err)
	return a.Applier.Apply(ctx, desc, mounts, opts...)
}
