package compress

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/identity"
	"github.com/moby/buildkit/util/leaseutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// jobKey identifies a job by its source, which is a step's record or a blob, and by the layout of its output.
type jobKey struct {
	source       string
	sharesFrames bool
}

// job compresses one layer, once for all running builds that need it. The blob is stored, but not attached to a
// record. If it were attached, BuildKit would put it into gzip images and export it even with mode=min.
type job struct {
	key    jobKey
	format format
	blob   *Blob
	users  int // guarded by Converter.mu

	ctx      context.Context
	cancel   context.CancelCauseFunc
	start    sync.Once
	isUrgent atomic.Bool // an export waits for it

	done  chan struct{}
	lease *leaseutil.LeaseRef
	desc  ocispec.Descriptor
	err   error
}

// tarSource writes a layer's tar.
type tarSource struct {
	write func(context.Context, io.Writer) error
	// release is always called, once write will not be called any more.
	release func()
	// diffID is what the tar must hash to, if that is known.
	diffID digest.Digest
	// mayBeStored is set if the chunk cache may already hold compressed frames of the tar's files.
	mayBeStored bool
}

// run starts the job unless it has been started, and waits for it.
func (c *Converter) run(ctx context.Context, j *job, source tarSource) (ocispec.Descriptor, error) {
	isFirst := false
	j.start.Do(func() { isFirst = true })
	if isFirst {
		go func() {
			defer close(j.done)
			defer source.release()
			j.desc, j.err = c.compress(j, source)
			j.blob.end(j.desc, j.err)
		}()
	} else {
		source.release()
	}
	select {
	case <-j.done:
		return j.desc, j.err
	case <-ctx.Done():
		return ocispec.Descriptor{}, context.Cause(ctx)
	}
}

func (j *job) hasFailed() bool {
	select {
	case <-j.done:
		return j.err != nil
	default:
		return false
	}
}

// drop cancels a job that has no more users, and frees its resources.
func (j *job) drop() {
	j.cancel(nil)
	j.start.Do(func() { close(j.done) })
	<-j.done
	j.blob.end(ocispec.Descriptor{}, context.Canceled)
	_ = j.blob.Close()
	if j.lease != nil {
		_ = j.lease.Discard(context.WithoutCancel(j.ctx)) // on failure, the lease expires eventually
	}
}

func (c *Converter) compress(j *job, source tarSource) (desc ocispec.Descriptor, err error) {
	lease, ctx, err := leaseutil.NewLease(j.ctx, c.Leases, leaseutil.MakeTemporary)
	if err != nil {
		return desc, err
	}
	j.lease = lease
	ref := "lazylayer-" + identity.NewID()
	writer, err := c.Store.Writer(ctx, content.WithRef(ref))
	if err != nil {
		return desc, err
	}
	defer func() {
		if _ = writer.Close(); err != nil {
			_ = c.Store.Abort(context.WithoutCancel(ctx), ref)
		}
	}()
	file, err := compat.OpenDownload(c.WorkerDir, ref)
	if err != nil {
		return desc, err
	}
	j.blob.Begin(file)

	archive, diffID := relay(func(dest io.Writer) error {
		return source.write(ctx, &yieldingWriter{ctx: ctx, dest: dest, isUrgent: &j.isUrgent})
	}), digest.SHA256.Digester()
	defer archive.Close()
	written, err := j.format.write(&growingWriter{dest: writer, file: file, blob: j.blob}, io.TeeReader(archive, diffID.Hash()), c.storedFrames(ctx, source))
	if err != nil {
		return desc, err
	}
	if source.diffID != "" && source.diffID != diffID.Digest() {
		return desc, errors.New("its tar has changed on disk")
	}
	desc = ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: writer.Digest(), Size: written.BlobSize, Annotations: chunked.Annotations(written)}
	desc.Annotations[labels.LabelUncompressed] = diffID.Digest().String()
	j.blob.end(desc, nil) // end the blob first, so that uploads need not wait for the commit
	return desc, c.commit(ctx, writer, desc)
}

func (c *Converter) commit(ctx context.Context, writer content.Writer, desc ocispec.Descriptor) error {
	proved := map[string]string{labels.LabelUncompressed: desc.Annotations[labels.LabelUncompressed]}
	err := writer.Commit(ctx, desc.Size, desc.Digest, content.WithLabels(proved))
	if errdefs.IsAlreadyExists(err) {
		_, err = c.Store.Update(ctx, content.Info{Digest: desc.Digest, Labels: proved}, "labels."+labels.LabelUncompressed)
	}
	return err
}

// growingWriter writes to the content store, and makes the written bytes available to the blob's readers.
type growingWriter struct {
	dest            io.Writer
	file            *os.File
	blob            *Blob
	written, synced int64
}

func (w *growingWriter) Write(p []byte) (int, error) {
	n, err := w.dest.Write(p)
	w.written += int64(n)
	w.blob.Grow(n)
	// Start writeback early, so that the store's sync at the end of the blob is quick.
	const stride = 8 << 20
	if w.written-w.synced >= stride {
		_ = unix.SyncFileRange(int(w.file.Fd()), w.synced, w.written-w.synced, unix.SYNC_FILE_RANGE_WRITE)
		w.synced = w.written
	}
	return n, err
}
