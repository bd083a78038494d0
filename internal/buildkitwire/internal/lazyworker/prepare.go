package lazyworker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/moby/buildkit/snapshot"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/records"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/snapshotter"
)

// offer is BuildKit's request to make the snapshot target without extraction.
type offer struct {
	key, target, parent string
	labels              map[string]string
}

// upcoming lists this layer's blob and those above it, as far as a label has room.
func (o offer) upcoming() []string {
	return strings.Split(o.labels[snapshotter.HintPrefix+"layers"], ",")
}

// accept returns ErrAlreadyExists if it has made the snapshot. BuildKit takes any
// other error as a reason to extract this layer and all above it, and drops it.
func (s workerSnapshotter) accept(ctx context.Context, o offer) error {
	blob, offers := s.noteHints(o.labels), s.layers.seriesOf(ctx)
	choices, err := s.choicesFor(ctx, blob, o)
	var whyNotLazy string
	if err == nil {
		s.anticipate(ctx, o, offers, choices.First())
		whyNotLazy, err = choices.Serve(s.layers.ledger, func(layer mountserver.Layer) error {
			if layer.IsStreamed() {
				defer s.showProgress(ctx, layer)()
			}
			return s.Snapshotter.Prepare(ctx, o.key, o.parent, snapshotter.LayerLabels(o.target, layer))
		})
	}
	switch {
	case errdefs.IsAlreadyExists(err):
		if whyNotLazy != "" {
			bklog.G(ctx).Infof("layer %s is streamed: %s", blob, whyNotLazy)
			s.keepBlob(ctx, choices.Streamed)
		}
		if offers.count(whyNotLazy); len(o.upcoming()) == 1 {
			offers.summarize(ctx, "")
		}
	case ctx.Err() == nil:
		s.noteExtraction(o, err)
		offers.summarize(ctx, extractionNotice(blob, err))
	}
	return err
}

func extractionNotice(blob digest.Digest, cause error) string {
	if blob == "" {
		return fmt.Sprintf("extracting the rest: %v", cause)
	}
	return fmt.Sprintf("extracting from layer %s up: %v", blob, cause)
}

func (s workerSnapshotter) noteExtraction(o offer, cause error) {
	reason := cause.Error()
	for _, listed := range o.upcoming() {
		if blob, err := digest.Parse(listed); err == nil {
			described, _ := s.layers.catalog.Describe(blob)
			s.layers.ledger.Serve(blob, described.Index.BlobSize, ledger.Extracted, reason)
		}
		reason = "a layer below it is"
	}
}

// choicesFor makes sure that the snapshot's name commits to what will be verified:
// a lazy layer's index digest, or a streamed layer's diff ID.
func (s workerSnapshotter) choicesFor(ctx context.Context, blob digest.Digest, o offer) (snapshotter.Choices, error) {
	described, ok := s.layers.catalog.Describe(blob)
	if !ok {
		return snapshotter.Choices{}, errors.New("only tars from a registry, or from a local or s3 cache, can be mounted")
	}
	below, ok := snapshot.ParseLayerSnapshotID(o.parent)
	if !ok && o.parent != "" {
		return snapshotter.Choices{}, errors.New("the layer below it was built here")
	}
	choices, claims := snapshotter.Choices{Streamed: described.Streamed(blob), WhyNotLazy: snapshotter.NoIndex}, []digest.Digest{described.DiffID}
	if layer := described.Layer(blob); layer.IsLazy() {
		choices.Lazy, claims = layer, append(claims, layer.Index.TOCDigest)
	} else if misplaced := o.labels[estargz.TOCJSONDigestAnnotation]; misplaced != "" {
		claims = append(claims, digest.Digest(misplaced))
	}
	if o.target != snapshot.LayerSnapshotID(snapshotter.ChainID(below, claims...)) {
		return choices, errors.New("it was described twice, with different digests")
	}
	known, err := records.Of(ctx, s.layers.records, o.target)
	if slices.ContainsFunc(known, func(r records.Record) bool { return r.IsWindows }) {
		return choices, errors.New("it belongs to a Windows image")
	}
	return choices, err
}

// anticipate starts on all the layers that BuildKit is about to offer, one by one.
// ctx lives until the last of them is accepted.
func (s workerSnapshotter) anticipate(ctx context.Context, o offer, offers *series, first mountserver.Layer) {
	var upcoming []mountserver.Layer
	for _, blob := range o.upcoming() {
		described, ok := s.layers.catalog.Describe(digest.Digest(blob))
		if !ok {
			break
		}
		if layer := described.Layer(digest.Digest(blob)); !offers.anticipated[layer.Blob] {
			offers.anticipated[layer.Blob] = true
			s.noteOrigin(layer.Blob, o.labels)
			upcoming = append(upcoming, layer)
		}
	}
	server := s.layers.server
	if len(upcoming) > 0 {
		go server.Anticipate(ctx, upcoming) //nolint:errcheck // each layer's own turn reports it
	}
	if o.parent == "" && first.IsLazy() {
		// A step nearly always follows, and the layers above take a while to record.
		go server.Prefetch(context.WithoutCancel(ctx), mountserver.Chain{first}, mountserver.StartupFiles) //nolint:errcheck // a guess
	}
}

// keepBlob covers a tar that the FUSE server still had from before a prune.
// Without its blob, the layer would be a hit only for builds that name its source.
func (s workerSnapshotter) keepBlob(ctx context.Context, layer mountserver.Layer) {
	if catalog := s.layers.catalog; !catalog.IsKept(ctx, layer.Blob) {
		if err := catalog.Keep(ctx, layer.Blob, layer.Index.BlobSize, io.Discard); err != nil {
			bklog.G(ctx).Warnf("layer %s: %v", layer.Blob, err)
		}
	}
}
