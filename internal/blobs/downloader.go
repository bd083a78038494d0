package blobs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/cache"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// Downloader puts whole blobs into the worker's store.
type Downloader struct{ reader *Reader }

// NewDownloader returns a Downloader for the store of reader.
func NewDownloader(reader *Reader) Downloader { return Downloader{reader} }

// Download writes a whole blob to dest. If the worker's store lacks the blob, Download fetches it, and stores
// it there if it matches its digest. Parts that are already on this machine are not fetched again.
func (d Downloader) Download(ctx context.Context, blob digest.Digest, size int64, dest io.Writer) error {
	from := d.reader.remoteOf(blob).withSize(size)
	err := d.storeFrom(ctx, from.desc, d.reader.bulk(from), dest)
	if layer.FaultOf(err) == layer.Corrupt && dest == io.Discard { // the reused parts may be the corrupt ones
		err = d.storeFrom(ctx, from.desc, d.reader.plain(from), dest)
	}
	return err
}

func (d Downloader) storeFrom(ctx context.Context, desc ocispec.Descriptor, source fetch.Source, dest io.Writer) error {
	r, blob, size := d.reader, desc.Digest, desc.Size
	known := r.entry(blob)
	ref, wanted := d.ingestRef(blob), ocispec.Descriptor{Digest: blob, Size: size}
	// OpenWriter waits for any other writer of the blob, so the two share one download.
	writer, err := content.OpenWriter(ctx, r.store, content.WithRef(ref), content.WithDescriptor(wanted))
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
		err = writer.Commit(ctx, size, blob, content.WithLabels(labelsOf(known)))
	}
	switch {
	case err == nil || errdefs.IsAlreadyExists(err):
		r.partial.Delete(blob)
		r.failures.Remove(blob)
		r.release(blob, true)
		return nil
	case ctx.Err() != nil && known.IsLazy(): // keep the partial download, because every build interrupts idle work
		r.partial.Store(blob, ref)
	default:
		_ = r.store.Abort(context.WithoutCancel(ctx), ref)
	}
	return fmt.Errorf("downloading the blob: %w", err)
}

// DownloadedBytes returns how many bytes of a blob a running Download has stored so far.
func (d Downloader) DownloadedBytes(ctx context.Context, blob digest.Digest) int64 {
	status, _ := d.reader.store.Status(ctx, d.ingestRef(blob))
	return status.Offset
}

// UnstoredLayers returns the deferred layers of ref whose blobs are not stored yet, and so still depend on their sources.
func (d Downloader) UnstoredLayers(ctx context.Context, ref cache.ImmutableRef) (layers []locations.Description) {
	if ref == nil {
		return nil
	}
	chain := ref.LayerChain()
	defer chain.Release(context.WithoutCancel(ctx)) //nolint:errcheck // only clones
	for _, record := range chain {
		blob := compat.BlobOf(record)
		if e := d.reader.entry(blob); e.IsDeferred && !d.reader.IsStored(ctx, blob) {
			layers = append(layers, e.Description)
		}
	}
	return layers
}

// ForgetAllBut is [locations.Table.UnmarkAllBut], and also drops those blobs' partial downloads and credentials.
func (d Downloader) ForgetAllBut(ctx context.Context, used map[digest.Digest]bool, listed time.Time) {
	r := d.reader
	for _, blob := range r.options.Locations.UnmarkAllBut(used, listed) {
		if ref, ok := r.partial.LoadAndDelete(blob); ok {
			_ = r.store.Abort(ctx, ref) // if this fails, the next start removes the partial download
		}
	}
	r.Release(ctx)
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
// BuildKit, so that only one of the two downloads the blob while the other waits.
func (d Downloader) ingestRef(blob digest.Digest) string {
	if d.reader.entry(blob).IsLazy() {
		return compat.LayerDownloadRef(blob)
	}
	return "lazylayer-" + blob.String()
}

// labelsOf returns the labels that BuildKit's own download would set: the descriptor, and the repository from
// which a push can mount the blob.
func labelsOf(e locations.Entry) map[string]string {
	all := map[string]string{}
	if e.MediaType != "" {
		all = compat.DescriptorLabels(e.MediaType, e.StargzAnnotations)
	}
	if repository, ok := e.LatestRepository(); ok {
		all[manifests.SourceKey(repository.Name)] = reference.Path(repository.Name)
	}
	return all
}
