package origin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// IsStored reports whether the worker's store has a blob.
func (c *Catalog) IsStored(ctx context.Context, blob digest.Digest) bool {
	_, store := c.view(blob)
	_, err := store.Info(ctx, blob)
	return err == nil
}

// Download writes a whole blob to dest. Unless the worker's store has the blob, it
// is downloaded, and stored there if it matches its digest.
func (c *Catalog) Download(ctx context.Context, blob digest.Digest, size int64, dest io.Writer) error {
	return c.StoreFrom(ctx, blob, size, dest, func() (io.ReadCloser, error) {
		if size == 0 { // no range can ask for that
			return http.NoBody, nil
		}
		return c.Source(blob).ReadRange(ctx, 0, size)
	})
}

// StoreFrom is Download, for a blob that comes from elsewhere.
func (c *Catalog) StoreFrom(ctx context.Context, blob digest.Digest, size int64, dest io.Writer, open func() (io.ReadCloser, error)) error {
	known, store := c.view(blob)
	// This waits for any other writer of the blob, and so shares its download.
	writer, err := content.OpenWriter(ctx, store, content.WithRef(ingestRef(blob)), content.WithDescriptor(ocispec.Descriptor{Digest: blob, Size: size}))
	switch {
	case errdefs.IsAlreadyExists(err) && dest == io.Discard:
		return nil
	case errdefs.IsAlreadyExists(err):
		return copyFrom(dest, func() (io.ReadCloser, error) { return c.Source(blob).ReadRange(ctx, 0, size) })
	case err != nil:
		return err
	}
	defer writer.Close()
	if err = writer.Truncate(0); err == nil {
		err = copyFrom(io.MultiWriter(dest, writer), open)
	}
	if err == nil && writer.Digest() != blob {
		err = &layer.Error{Fault: layer.Corrupt, Blob: blob, Err: errors.New("it does not match its digest")}
	}
	if err == nil {
		err = writer.Commit(ctx, size, blob, content.WithLabels(known.labels()))
	}
	if err != nil && !errdefs.IsAlreadyExists(err) {
		_ = store.Abort(context.WithoutCancel(ctx), ingestRef(blob))
		return fmt.Errorf("downloading the blob: %w", err)
	}
	return nil
}

// DownloadedBytes returns how many bytes of a blob Download has, while it is at work.
func (c *Catalog) DownloadedBytes(ctx context.Context, blob digest.Digest) int64 {
	_, store := c.view(blob)
	status, _ := store.Status(ctx, ingestRef(blob))
	return status.Offset
}

// DropUnfinished removes the blobs that a killed daemon was writing. containerd would keep
// those under no lease for a day, beyond a prune's reach. Nobody may be writing yet.
func DropUnfinished(ctx context.Context, store content.IngestManager) error {
	unfinished, err := store.ListStatuses(ctx)
	for _, status := range unfinished {
		err = errors.Join(err, store.Abort(ctx, status.Ref))
	}
	return err
}

func ingestRef(blob digest.Digest) string { return "lazylayer-" + blob.String() }

func copyFrom(dest io.Writer, open func() (io.ReadCloser, error)) error {
	body, err := open()
	if err != nil {
		return err
	}
	defer body.Close()
	_, err = io.CopyBuffer(struct{ io.Writer }{dest}, body, make([]byte, 256<<10))
	return err
}

// labels are those that BuildKit's own download would leave: the descriptor,
// and the repository from which a push can mount the blob.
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
