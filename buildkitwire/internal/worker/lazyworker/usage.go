package lazyworker

import (
	"context"
	"errors"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/compat"
)

// BuildKit measures only records that are not lazy, and drops all lazy records at start-up. It decides which are lazy
// by asking the content store for each blob. See compat's TestAssumeABlobsInfoDecidesWhatIsMeasuredAndWhatSurvives.

// extraSizes maps each lazy or mounted blob to the disk space that its layer uses in addition to the blob.
type extraSizes map[digest.Digest]int64

type extraSizesKey struct{}

// countingStore reports lazy blobs as stored while BuildKit starts, and while it measures disk usage.
type countingStore struct {
	content.Store
	worker *Worker
}

func (s countingStore) Info(ctx context.Context, blob digest.Digest) (content.Info, error) {
	info, err := s.Store.Info(ctx, blob)
	sizes, _ := ctx.Value(extraSizesKey{}).(extraSizes)
	extra, isMeasured := sizes[blob]
	if errdefs.IsNotFound(err) && (isMeasured || !s.worker.hasStarted.Load() && s.worker.locations.Get(blob).IsDeferred) {
		info, err = content.Info{Digest: blob}, nil
	}
	info.Size += extra
	return info, err
}

// measuring returns a context in which BuildKit includes chunks, streamed tars and an output's originals in each
// layer's size, and also measures the records that are built on lazy layers.
func (w *Worker) measuring(ctx context.Context) (context.Context, error) {
	w.measured.Lock()
	defer w.measured.Unlock()
	all, recordsErr := compat.RecordsWithBlobs(w.MetadataStore)
	tars, tarsErr := w.snapshotter.TarSizes(ctx)
	if err := errors.Join(recordsErr, tarsErr); err != nil {
		return nil, err
	}
	chunksOf, sizes, totals := fetch.CacheUsage(w.root), extraSizes{}, map[string]int64{}
	for _, record := range all {
		blob := record.Layer.Digest
		extra := chunksOf(blob.String()) + tars[blob]
		if w.locations.Get(blob).IsDeferred {
			extra += w.sizeOf(ctx, w.originalsOf(ctx, record)...)
		} else if extra == 0 && record.IsExtracted {
			continue
		}
		sizes[blob], totals[record.ID] = extra, extra+w.sizeOf(ctx, blob)
		if last, ok := w.measured.totals[record.ID]; !ok || last != totals[record.ID] {
			if err := record.Change(ctx, w.CacheMgr, compat.ForgetSize); err != nil {
				return nil, err
			}
		}
	}
	w.measured.totals = totals
	return context.WithValue(ctx, extraSizesKey{}, sizes), nil
}

// originalsOf returns the blobs that a record holds, but that BuildKit does not count.
func (w *Worker) originalsOf(ctx context.Context, record compat.Record) []digest.Digest {
	counted := append(compat.Variants(ctx, w.ContentStore(), record.Layer.Digest), record.Layer)
	return slices.DeleteFunc(compat.HeldBlobs(ctx, w.LeaseManager(), record), func(held digest.Digest) bool {
		return slices.ContainsFunc(counted, func(desc ocispec.Descriptor) bool { return desc.Digest == held })
	})
}

// sizeOf returns the total size of the given blobs that are stored.
func (w *Worker) sizeOf(ctx context.Context, blobs ...digest.Digest) (total int64) {
	for _, blob := range blobs {
		info, _ := w.ContentStore().Info(ctx, blob)
		total += info.Size
	}
	return total
}
