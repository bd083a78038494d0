package compress

// This file writes a job's blob into the content store.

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
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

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
		_ = writer.Close()
		if err != nil {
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
	dest := &growingWriter{dest: writer, file: file, blob: j.blob}
	written, err := j.format.write(dest, io.TeeReader(archive, diffID.Hash()))
	if err != nil {
		return desc, err
	}
	if source.diffID != "" && source.diffID != diffID.Digest() {
		return desc, errors.New("its tar has changed on disk")
	}
	desc = ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: writer.Digest(), Size: written.BlobSize}
	desc.Annotations = chunked.Annotations(written)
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
