package origin

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// IsStored reports whether the worker's store has a blob.
func (c *Catalog) IsStored(ctx context.Context, blob digest.Digest) bool {
	_, store := c.view(blob)
	if store == nil {
		return false
	}
	_, err := store.Info(ctx, blob)
	return err == nil
}

// Download writes a whole blob to dest. If the worker's store lacks the blob, Download fetches it, and stores
// it there if it matches its digest. Parts that are already on this machine are not fetched again.
func (c *Catalog) Download(ctx context.Context, blob digest.Digest, size int64, dest io.Writer) error {
	r := c.readOf(blob).withSize(size)
	err := c.storeFrom(ctx, r, dest, r.bulk)
	if layer.FaultOf(err) == layer.Corrupt && dest == io.Discard { // the reused parts may be the corrupt ones
		err = c.storeFrom(ctx, r, dest, r.plain)
	}
	return err
}

// Store verifies and stores a blob as Download does, for a blob that was made on this machine.
func (c *Catalog) Store(ctx context.Context, blob digest.Digest, size int64, made io.Reader) error {
	return c.storeFrom(ctx, c.readOf(blob).withSize(size), io.Discard, func(_ context.Context, offset, _ int64) (io.ReadCloser, error) {
		_, err := io.CopyN(io.Discard, made, offset)
		return io.NopCloser(made), err
	})
}

func (c *Catalog) storeFrom(ctx context.Context, r read, dest io.Writer, source sourceFunc) error {
	blob, size := r.desc.Digest, r.desc.Size
	known, store := c.view(blob)
	ref := known.ingestRef(blob)
	// OpenWriter waits for any other writer of the blob, so the two share one download.
	writer, err := content.OpenWriter(ctx, store, content.WithRef(ref), content.WithDescriptor(ocispec.Descriptor{Digest: blob, Size: size}))
	switch {
	case errdefs.IsAlreadyExists(err) && dest == io.Discard:
		return nil
	case errdefs.IsAlreadyExists(err):
		return copyRange(ctx, dest, source, 0, size)
	case err != nil:
		return err
	}
	defer writer.Close()
	var offset int64
	if status, _ := writer.Status(); dest == io.Discard && status.Offset <= size {
		offset = status.Offset
	} else {
		err = writer.Truncate(0)
	}
	if err == nil {
		err = copyRange(ctx, io.MultiWriter(dest, writer), source, offset, size-offset)
	}
	if err == nil && writer.Digest() != blob {
		err = mismatch(blob)
	}
	if err == nil {
		err = writer.Commit(ctx, size, blob, content.WithLabels(known.labels()))
	}
	switch {
	case err == nil || errdefs.IsAlreadyExists(err):
		c.noteStored(blob)
		return nil
	case ctx.Err() != nil && known.isLazy(): // keep the partial download, because every build interrupts idle work
		c.update(blob, func(e *entry) { e.hasPartialDownload = true })
	default:
		_ = store.Abort(context.WithoutCancel(ctx), ref)
	}
	return fmt.Errorf("downloading the blob: %w", err)
}

// DownloadedBytes returns how many bytes of a blob a running Download has stored so far.
func (c *Catalog) DownloadedBytes(ctx context.Context, blob digest.Digest) int64 {
	known, store := c.view(blob)
	status, _ := store.Status(ctx, known.ingestRef(blob))
	return status.Offset
}

// DropUnfinished removes the blobs that a killed daemon was writing. Without a lease, containerd would keep
// them for a day, and a prune would not remove them. Call it before anything writes to the store.
func DropUnfinished(ctx context.Context, store content.IngestManager) error {
	unfinished, err := store.ListStatuses(ctx)
	for _, status := range unfinished {
		err = errors.Join(err, store.Abort(ctx, status.Ref))
	}
	return err
}

// ingestRef returns the ingest reference for downloading a blob. A lazy blob uses the same reference as
// BuildKit, so that only one of the catalog and BuildKit downloads the blob while the other waits.
func (e entry) ingestRef(blob digest.Digest) string {
	if e.isLazy() {
		return compat.LayerDownloadRef(blob)
	}
	return "lazylayer-" + blob.String()
}

func copyRange(ctx context.Context, dest io.Writer, source fetch.Source, offset, length int64) error {
	if length == 0 { // a Range header cannot ask for zero bytes
		return nil
	}
	body, err := source.ReadRange(ctx, offset, length)
	if err != nil {
		return err
	}
	defer body.Close()
	_, err = io.CopyBuffer(struct{ io.Writer }{dest}, body, make([]byte, min(length, 256<<10)))
	return err
}

// labels returns the labels that BuildKit's own download would set: the descriptor, and the repository from
// which a push can mount the blob.
func (e entry) labels() map[string]string {
	all := map[string]string{}
	if e.description.MediaType != "" {
		all = compat.DescriptorLabels(e.description.MediaType, e.description.StargzAnnotations)
	}
	if len(e.locations) > 0 && e.locations[0].Store == nil {
		name := e.locations[0].Repository.Name
		all[manifests.SourceKey(name)] = reference.Path(name)
	}
	return all
}
