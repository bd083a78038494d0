package compress

// This file writes the blobs of a pass into the content store.

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/identity"
	"github.com/moby/buildkit/util/leaseutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// compress reads a tar once, and gives each job of the pass its blob.
func (c *Converter) compress(p *pass, source tarSource) error {
	diffID, start := digest.SHA256.Digester(), newStartHash()
	dests := []io.Writer{diffID.Hash(), start}
	var blobs []*blobWriter
	for _, j := range p.jobs {
		blob, err := c.beginBlob(p.ctx, j)
		if err != nil {
			return err
		}
		defer blob.close()
		blobs, dests = append(blobs, blob), append(dests, blob.encoder)
	}
	err := relay(io.MultiWriter(dests...), func(dest io.Writer) error {
		return source.write(p.ctx, &yieldingWriter{pass: p, dest: dest, allowance: c.Allowance})
	})
	if err != nil {
		return err
	} else if source.diffID != "" && source.diffID != diffID.Digest() {
		return errors.New("its tar has changed on disk")
	}
	var commits errgroup.Group
	for _, blob := range blobs {
		blob.job.tarStart = start.digest()
		proved := diffID.Digest()
		commits.Go(func() error { return blob.commit(proved) })
	}
	return commits.Wait()
}

// blobWriter writes a job's blob to the content store, and makes the written bytes available to the blob's readers.
type blobWriter struct {
	ctx     context.Context // has the job's lease
	job     *job
	store   content.Store
	ref     string
	ingest  content.Writer
	file    *os.File
	encoder encoder

	written, synced int64
}

func (c *Converter) beginBlob(ctx context.Context, j *job) (_ *blobWriter, err error) {
	w := &blobWriter{job: j, store: c.Store, ref: "lazylayer-" + identity.NewID()}
	if j.lease, w.ctx, err = leaseutil.NewLease(ctx, c.Leases, leaseutil.MakeTemporary); err != nil {
		return nil, err
	}
	if w.ingest, err = c.Store.Writer(w.ctx, content.WithRef(w.ref)); err != nil {
		return nil, err
	}
	if w.file, err = compat.OpenDownload(c.WorkerDir, w.ref); err == nil {
		j.blob.Begin(w.file)
		w.encoder, err = j.format.newEncoder(w)
	}
	if err != nil {
		w.close()
		return nil, err
	}
	return w, nil
}

func (w *blobWriter) Write(p []byte) (int, error) {
	n, err := w.ingest.Write(p)
	w.written += int64(n)
	w.job.blob.Grow(n)
	// Start writeback early, so that the store's sync at the end of the blob is quick.
	const stride = 8 << 20
	if w.written-w.synced >= stride {
		_ = unix.SyncFileRange(int(w.file.Fd()), w.synced, w.written-w.synced, unix.SYNC_FILE_RANGE_WRITE)
		w.synced = w.written
	}
	return n, err
}

func (w *blobWriter) commit(diffID digest.Digest) error {
	if err := w.encoder.Close(); err != nil {
		return err
	}
	desc := ocispec.Descriptor{MediaType: w.job.format.mediaType(), Digest: w.ingest.Digest(), Size: w.written}
	desc.Annotations = w.encoder.annotations()
	desc.Annotations[labels.LabelUncompressed] = diffID.String()
	w.job.blob.end(desc, nil) // end the blob first, so that uploads need not wait for the commit

	proved := map[string]string{labels.LabelUncompressed: diffID.String()}
	err := w.ingest.Commit(w.ctx, desc.Size, desc.Digest, content.WithLabels(proved))
	if errdefs.IsAlreadyExists(err) {
		_, err = w.store.Update(w.ctx, content.Info{Digest: desc.Digest, Labels: proved}, "labels."+labels.LabelUncompressed)
	}
	if err == nil {
		w.job.desc = desc
	}
	return err
}

// close removes the blob, unless it has been committed.
func (w *blobWriter) close() {
	if w.encoder != nil {
		_ = w.encoder.Close()
	}
	_ = w.ingest.Close()
	if w.job.desc.Digest == "" {
		_ = w.store.Abort(context.WithoutCancel(w.ctx), w.ref)
	}
}
