package lazyworker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/progress"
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

// answer handles an offer, and returns ErrAlreadyExists if it has created the snapshot. BuildKit discards any other
// error, and extracts this layer and all layers above it.
func (s workerSnapshotter) answer(ctx context.Context, o offer) error {
	s.noteHints(o.Hints)
	records, err := compat.RecordsOf(ctx, s.worker.MetadataStore, o.target)
	if err != nil {
		return err
	}
	offers := s.worker.takeSeries(ctx, o)
	ctx = offers.entry.Context(ctx)
	switch accepted, err := s.accept(ctx, o, records, offers); {
	case err == nil:
		if l := accepted.Layer(); l.IsStreamed() {
			bklog.G(ctx).Infof("layer %s is streamed: %s", o.Blob, accepted.WhyNotLazy)
			s.storeBlob(ctx, l)
		}
		offers.count(accepted.WhyNotLazy)
	case s.extractAlone(ctx, o, records, err):
		offers.extracted = append(offers.extracted, fmt.Sprintf("extracted layer %s: %v", o.Blob, err))
	default:
		if ctx.Err() == nil {
			s.noteDeclined(o, err)
			offers.summarize(ctx, extractionNotice(o.Blob, err))
		}
		return err
	}
	if len(o.Above) == 0 {
		offers.summarize(ctx, "")
	} else {
		s.worker.continueSeries(ctx, o, offers)
	}
	return fmt.Errorf("lazy snapshot %q: %w", o.target, errdefs.ErrAlreadyExists)
}

func (s workerSnapshotter) accept(ctx context.Context, o offer, records []compat.Record, offers *series) (
	snapshot.Acceptance, error,
) {
	described, ok := s.worker.locations.Describe(o.Blob)
	if o.Blob == digest.FromBytes(nil) {
		return snapshot.Acceptance{}, &layer.Error{Fault: layer.Unsupported, Blob: o.Blob, Err: errors.New("it has no bytes")}
	} else if !ok {
		return snapshot.Acceptance{}, errors.New("it is not a plain tar, or its source cannot serve ranges")
	}
	if slices.ContainsFunc(records, func(r compat.Record) bool { return r.IsWindows }) {
		return snapshot.Acceptance{}, errors.New("it belongs to a Windows image")
	}
	offered := snapshot.Offer{Name: o.target, Parent: o.parent, Layer: described.Description, HintedTOCDigest: o.TOCDigest}
	if len(records) > 0 && o.parent != "" {
		offered.Parent = records[0].ParentName
	}
	anticipate := func() { s.anticipate(ctx, o, offers, offered.Preferred()) }
	return offered.Accept(s.worker.table, anticipate, func(a snapshot.Acceptance) error {
		defer s.worker.waits.Show(ctx, layer.Chain{a.Layer()}.Has)()
		if a.Layer().IsStreamed() {
			defer s.showProgress(ctx, a.Layer())()
		}
		return s.Snapshotter.Prepare(ctx, o.key, o.parent, a.Labels(o.target))
	})
}

// extractAlone extracts a layer that FUSE cannot serve, and reports whether that worked. If BuildKit extracted the
// layer, it would also extract all layers above it.
func (s workerSnapshotter) extractAlone(ctx context.Context, o offer, records []compat.Record, why error) bool {
	i := slices.IndexFunc(records, func(r compat.Record) bool { return r.Layer.Digest == o.Blob && !r.IsWindows })
	if i < 0 || len(o.Above) == 0 || layer.FaultOf(why) != layer.Unsupported {
		return false
	}
	defer func(start time.Time) { s.worker.table.Waited(o.Blob, time.Since(start)) }(time.Now())
	done := progress.OneOff(ctx, "extracting "+o.Blob.String())
	if done(s.worker.localCopies.ExtractAs(ctx, o.target, o.parent, records[i])) != nil {
		return false // BuildKit tries too, and fails as stock does
	}
	s.worker.table.Declined(o.Blob, records[i].Layer.Size, why.Error())
	return true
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
		described, _ := s.worker.locations.Describe(blob)
		s.worker.table.Declined(blob, described.Index.BlobSize, reason)
		reason = "a layer below it is extracted"
	}
}

// anticipate starts the downloads for all layers that BuildKit is about to offer one by one. ctx stays valid until the
// last of them is accepted.
func (s workerSnapshotter) anticipate(ctx context.Context, o offer, offers *series, first layer.Layer) {
	var upcoming []layer.Layer
	for _, blob := range o.upcoming() {
		described, ok := s.worker.locations.Describe(blob)
		if !ok {
			break
		}
		if !offers.anticipated[blob] {
			offers.anticipated[blob] = true
			s.noteLocation(blob, o.Hints)
			upcoming = append(upcoming, withoutProfile(described.Preferred()))
		}
	}
	server := s.worker.server
	users := s.worker.builds.Of(o.Sessions)
	if len(users) == 0 {
		return
	}
	if len(upcoming) > 0 {
		// Each layer's own offer reports the error.
		users[0].GoWith(ctx, func(ctx context.Context) { _ = server.Anticipate(ctx, upcoming) })
	}
	if o.parent == "" && first.IsLazy() {
		// Prefetch a shell's start-up files now: a step nearly always follows, and recording the higher layers takes a
		// while.
		users[0].Go(func(ctx context.Context) {
			_, _ = server.Prefetch(ctx, layer.Chain{withoutProfile(first)}, prefetch.StartupFiles) // best effort
		})
	}
}

// withoutProfile removes a layer's access profile, for use before the step is known.
func withoutProfile(l layer.Layer) layer.Layer {
	l.Profile = ""
	return l
}

// storeBlob downloads a streamed layer's blob if it is missing, which happens when the FUSE server still had the tar
// from before a prune. Without its blob, the layer would be a hit only for builds that name its source.
func (s workerSnapshotter) storeBlob(ctx context.Context, l layer.Layer) {
	if !s.worker.blobs.IsStored(ctx, l.Blob) {
		if err := s.worker.downloader.Download(ctx, l.Blob, l.Size(), io.Discard); err != nil {
			bklog.G(ctx).Warnf("layer %s: %v", l.Blob, err)
		}
	}
}
