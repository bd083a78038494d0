package blobs

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/manifests"
)

// IsKept reports whether the worker's store has a blob.
func (c *Catalog) IsKept(ctx context.Context, blob digest.Digest) bool {
	_, store := c.view(blob)
	_, err := store.Info(ctx, blob)
	return err == nil
}

// Keep writes a whole blob to also. Unless the worker's store has the blob, it
// is downloaded, and stored there if it matches its digest.
func (c *Catalog) Keep(ctx context.Context, blob digest.Digest, size int64, also io.Writer) error {
	return c.KeepFrom(ctx, blob, size, also, func() (io.ReadCloser, error) { return c.Source(blob).ReadRange(ctx, 0, size) })
}

// KeepFrom is Keep, for a blob that comes from elsewhere.
func (c *Catalog) KeepFrom(ctx context.Context, blob digest.Digest, size int64, also io.Writer, open func() (io.ReadCloser, error)) error {
	known, store := c.view(blob)
	// This waits for any other writer of the blob, and so shares its download.
	writer, err := content.OpenWriter(ctx, store, content.WithRef(ingestRef(blob)), content.WithDescriptor(ocispec.Descriptor{Digest: blob, Size: size}))
	switch {
	case errdefs.IsAlreadyExists(err) && also == io.Discard:
		return nil
	case errdefs.IsAlreadyExists(err):
		return copyFrom(also, func() (io.ReadCloser, error) { return c.Source(blob).ReadRange(ctx, 0, size) })
	case err != nil:
		return err
	}
	defer writer.Close()
	if err = writer.Truncate(0); err == nil {
		err = copyFrom(io.MultiWriter(also, writer), open)
	}
	if err == nil && writer.Digest() != blob {
		err = errors.New("it does not match its digest")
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

// KeptSoFar returns how many bytes of a blob Keep has, while it is at work.
func (c *Catalog) KeptSoFar(ctx context.Context, blob digest.Digest) int64 {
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
		all[mediaTypeLabel] = e.description.MediaType
		for key, value := range e.description.StargzAnnotations {
			if labels.Validate(annotationLabelPrefix+key, value) == nil {
				all[annotationLabelPrefix+key] = value
			}
		}
	}
	if len(e.origins) > 0 && e.origins[0].place.Source == nil {
		name := e.origins[0].repository.Name
		all[manifests.SourceKey(name)] = reference.Path(name)
	}
	return all
}
