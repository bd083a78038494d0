package lazyworker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/moby/buildkit/snapshot"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/records"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/snapshotter"
)

// offer is BuildKit's request to make the snapshot target without extraction.
type offer struct {
	key, target, parent string
	labels              map[string]string
}

// accept returns ErrAlreadyExists if it has made the snapshot. BuildKit takes any
// other error as a reason to extract this layer and all above it, and drops it.
func (s workerSnapshotter) accept(ctx context.Context, o offer) error {
	blob := s.noteHints(o.labels)
	layer, err := s.layerFor(ctx, blob, o)
	if err == nil {
		s.anticipate(ctx, o, layer)
		if layer.IsStreamed() {
			defer s.showProgress(ctx, layer)()
		}
		err = s.Snapshotter.Prepare(ctx, o.key, o.parent, snapshotter.LayerLabels(o.target, layer))
	}
	if errdefs.IsAlreadyExists(err) {
		if layer.IsStreamed() {
			bklog.G(ctx).Infof("layer %s is streamed: it has no zstd:chunked index", blob)
			s.keepBlob(ctx, layer)
		}
		return err
	}
	if ctx.Err() == nil {
		notice := fmt.Sprintf("extracting from layer %s up: %v", blob, err)
		bklog.G(ctx).Info(notice)
		if !errors.Is(err, errNotFromRegistry) {
			_ = progress.OneOff(ctx, notice)(nil)
		}
	}
	return err
}

var errNotFromRegistry = errors.New("it is not a tar from a registry")

// layerFor makes sure that the snapshot's name commits to what will be verified:
// a lazy layer's index digest, or a streamed layer's diff ID.
func (s workerSnapshotter) layerFor(ctx context.Context, blob digest.Digest, o offer) (mountserver.Layer, error) {
	described, ok := s.layers.catalog.Describe(blob)
	if !ok {
		return mountserver.Layer{}, errNotFromRegistry
	}
	var below []digest.Digest
	if o.parent != "" {
		parentChainID, ok := snapshot.ParseLayerSnapshotID(o.parent)
		if !ok {
			return mountserver.Layer{}, errors.New("the layer below it was built here")
		}
		below = append(below, parentChainID)
	}
	layer, claims := described.Layer(blob), []digest.Digest{described.DiffID}
	if layer.IsLazy() {
		claims = append(claims, layer.Index.TOCDigest)
	} else if eStargz := o.labels[estargz.TOCJSONDigestAnnotation]; eStargz != "" {
		claims = append(claims, digest.Digest(eStargz))
	}
	if o.target != snapshot.LayerSnapshotID(identity.ChainID(append(below, identity.ChainID(claims)))) {
		return layer, errors.New("it was described twice, with different digests")
	}
	known, err := records.Of(ctx, s.layers.records, o.target)
	if slices.ContainsFunc(known, func(r records.Record) bool { return r.IsWindows }) {
		return layer, errors.New("it belongs to a Windows image")
	}
	return layer, err
}

// anticipate starts on all the layers that BuildKit is about to offer, one by one.
// ctx lives until the last of them is accepted.
func (s workerSnapshotter) anticipate(ctx context.Context, o offer, first mountserver.Layer) {
	var upcoming []mountserver.Layer
	for blob := range strings.SplitSeq(o.labels[hintPrefix+"layers"], ",") {
		described, ok := s.layers.catalog.Describe(digest.Digest(blob))
		if !ok {
			break
		}
		layer := described.Layer(digest.Digest(blob))
		if !layer.IsStreamed() && layer.Profile == "" {
			continue
		}
		key := anticipation{ctx.Done(), layer.Blob}
		if _, started := s.layers.anticipated.LoadOrStore(key, nil); !started {
			context.AfterFunc(ctx, func() { s.layers.anticipated.Delete(key) })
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
		go server.Prefetch(context.WithoutCancel(ctx), mountserver.Chain{first}, startupFiles) //nolint:errcheck // a guess
	}
}

// anticipation is a blob that one series of offers has started on.
type anticipation struct {
	offers <-chan struct{}
	blob   digest.Digest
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

// showProgress follows a download in the build's output.
func (s workerSnapshotter) showProgress(ctx context.Context, layer mountserver.Layer) (stop func()) {
	output, _, _ := progress.NewFromContext(ctx)
	id, status := "streaming "+layer.Blob.String(), progress.Status{Total: int(layer.Index.BlobSize), Started: new(time.Now())}
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		defer output.Close()
		for ticks := time.Tick(150 * time.Millisecond); status.Completed == nil; {
			select {
			case <-ticks:
			case <-stopping:
				status.Completed = new(time.Now())
			}
			if status.Current = int(s.layers.catalog.KeptSoFar(ctx, layer.Blob)); s.layers.catalog.IsKept(ctx, layer.Blob) {
				status.Current = status.Total
			}
			_ = output.Write(id, status)
		}
	}()
	return func() {
		close(stopping)
		<-stopped
	}
}
