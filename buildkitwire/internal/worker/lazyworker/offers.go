package lazyworker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/prefetch"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// offer is BuildKit's request to make the snapshot target without extraction.
type offer struct {
	key, target, parent string
	compat.Hints
}

// answer returns ErrAlreadyExists if it has made the snapshot. BuildKit takes any
// other error as a reason to extract this layer and all above it, and drops it.
func (s workerSnapshotter) answer(ctx context.Context, o offer) error {
	s.noteHints(o.Hints)
	offers := s.worker.takeSeries(o)
	accepted, err := s.accept(ctx, o, offers)
	if err != nil {
		if ctx.Err() == nil {
			s.noteDeclined(o, err)
			offers.summarize(ctx, extractionNotice(o.Blob, err))
		}
		return err
	}
	if l := accepted.Layer(); l.IsStreamed() {
		bklog.G(ctx).Infof("layer %s is streamed: %s", o.Blob, accepted.WhyNotLazy)
		s.storeBlob(ctx, l)
	}
	if offers.count(accepted.WhyNotLazy); len(o.Above) == 0 {
		offers.summarize(ctx, "")
	} else {
		s.worker.continueSeries(ctx, o, offers)
	}
	return fmt.Errorf("lazy snapshot %q: %w", o.target, errdefs.ErrAlreadyExists)
}

func (s workerSnapshotter) accept(ctx context.Context, o offer, offers *series) (snapshot.Acceptance, error) {
	described, ok := s.worker.catalog.Describe(o.Blob)
	if !ok {
		return snapshot.Acceptance{}, errors.New("only tars from a registry, or from a local or s3 cache, can be mounted")
	}
	records, err := compat.RecordsOf(ctx, s.worker.MetadataStore, o.target)
	if slices.ContainsFunc(records, func(r compat.Record) bool { return r.IsWindows }) {
		err = errors.New("it belongs to a Windows image")
	}
	if err != nil {
		return snapshot.Acceptance{}, err
	}
	offered := snapshot.Offer{Name: o.target, Parent: o.parent, Layer: described.Description, HintedTOCDigest: o.TOCDigest}
	return offered.Accept(s.worker.table, func() { s.anticipate(ctx, o, offers, offered.Preferred()) }, func(a snapshot.Acceptance) error {
		if a.Layer().IsStreamed() {
			defer s.showProgress(ctx, a.Layer())()
		}
		return s.Snapshotter.Prepare(ctx, o.key, o.parent, a.Labels(o.target))
	})
}

func extractionNotice(blob digest.Digest, cause error) string {
	if blob == "" {
		return fmt.Sprintf("extracting the rest: %v", cause)
	}
	return fmt.Sprintf("extracting from layer %s up: %v", blob, cause)
}

// upcoming lists this layer's blob and those above it.
func (o offer) upcoming() []digest.Digest {
	if o.Blob == "" {
		return nil
	}
	return append([]digest.Digest{o.Blob}, o.Above...)
}

func (s workerSnapshotter) noteDeclined(o offer, cause error) {
	reason := cause.Error()
	for _, blob := range o.upcoming() {
		described, _ := s.worker.catalog.Describe(blob)
		s.worker.table.Declined(blob, described.Index.BlobSize, reason)
		reason = "a layer below it is"
	}
}

// anticipate starts on all the layers that BuildKit is about to offer, one by one.
// ctx lives until the last of them is accepted.
func (s workerSnapshotter) anticipate(ctx context.Context, o offer, offers *series, first layer.Layer) {
	var upcoming []layer.Layer
	for _, blob := range o.upcoming() {
		described, ok := s.worker.catalog.Describe(blob)
		if !ok {
			break
		}
		if !offers.anticipated[blob] {
			offers.anticipated[blob] = true
			s.noteLocation(blob, o.Hints)
			upcoming = append(upcoming, described.Preferred())
		}
	}
	server := s.worker.server
	if len(upcoming) > 0 {
		go server.Anticipate(ctx, upcoming) //nolint:errcheck // each layer's own turn reports it
	}
	if o.parent == "" && first.IsLazy() {
		// A step nearly always follows, and the layers above take a while to record.
		go server.Prefetch(context.WithoutCancel(ctx), layer.Chain{first}, prefetch.StartupFiles) //nolint:errcheck // a guess
	}
}

// storeBlob covers a tar that the FUSE server still had from before a prune.
// Without its blob, the layer would be a hit only for builds that name its source.
func (s workerSnapshotter) storeBlob(ctx context.Context, l layer.Layer) {
	if catalog := s.worker.catalog; !catalog.IsStored(ctx, l.Blob) {
		if err := catalog.Download(ctx, l.Blob, l.Size(), io.Discard); err != nil {
			bklog.G(ctx).Warnf("layer %s: %v", l.Blob, err)
		}
	}
}
