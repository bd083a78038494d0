package proxyplugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/snapshotters"
	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/oci/stores"
	"github.com/lazylayer/lazylayer/internal/prefetch"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// exportAdvice warns that BuildKit silently leaves some steps out of a cache export. The snapshotter can only log
// this advice, and cannot prevent the loss.
const exportAdvice = "a cache export keeps the steps that run on these layers only with " +
	"compression=zstd,force-compression=true, and only in stages that the target is built FROM"

// offer is a client's request to make the snapshot target without extraction.
type offer struct {
	key, parent, target string
	fromBuildKit        bool
	claim
	above []digest.Digest // the blobs that will be offered next
}

// claim is what a client's labels say of a layer. Any part may be missing.
type claim struct {
	reference string
	blob      digest.Digest
	tocDigest digest.Digest
}

// claimOf reads BuildKit's labels, or else containerd's.
func claimOf(labels map[string]string) claim {
	hints := compat.HintsIn(labels)
	return claim{
		reference: cmp.Or(hints.Reference, labels[snapshotters.TargetRefLabel]),
		blob:      cmp.Or(hints.Blob, compat.ValidDigest(labels[snapshotters.TargetLayerDigestLabel])),
		tocDigest: hints.TOCDigest,
	}
}

func newOffer(key, parent string, labels map[string]string) offer {
	o := offer{key: key, parent: parent, target: labels[snapshots.LabelSnapshotRef], claim: claimOf(labels)}
	o.fromBuildKit, o.above = compat.IsOfferKey(key), compat.HintsIn(labels).Above
	if o.above == nil {
		o.above = compat.BlobsAbove(labels[snapshotters.TargetImageLayersLabel])
	}
	return o
}

func (o offer) describe() string { return cmp.Or(o.blob.String(), fmt.Sprintf("%.200q", o.target)) }

// accept returns nil once the target exists, and otherwise why the layer has to be extracted.
func (s *Snapshotter) accept(ctx context.Context, o offer) error {
	if existing, found := s.findTarget(ctx, o); found {
		if !o.fromBuildKit {
			o.claim = claim{} // this client is never checked again, so ignore its claim
		}
		return s.checkClaim(ctx, existing, o.claim)
	}
	if s.options.NotLazy != nil {
		return s.options.NotLazy
	}
	if o.reference == "" || o.blob == "" {
		return errors.New("the client does not say which registry has it")
	}
	listed, err := s.origins.lookUp(ctx, o.claim)
	if err != nil {
		return err
	}
	described := s.describe(o, listed)
	switch {
	case !manifests.IsTar(listed.Descriptor) || strings.HasPrefix(listed.ImagePlatform, "windows/"):
		return errors.New("it is not a plain tar of a Linux image")
	case listed.DiffID == "" && !described.Preferred().IsLazy(): // the tag has moved; only labels describe it
		return fmt.Errorf("%s no longer lists it", o.reference)
	}
	begin := func() { s.anticipate(o, described.Preferred()) }
	accepted, err := described.Accept(s.options.Table, begin, func(a snapshot.Acceptance) error {
		labels := map[string]string{snapshots.LabelSnapshotRef: o.target, originLabel: originFormat + o.reference}
		if a.NeedsUserChecks {
			labels[compat.RemoteLabel] = "lazylayer"
		}
		// Add the key to make the name unique, because another namespace may have the same target on another parent.
		return s.CommitLayer(ctx, o.key, o.key+"/"+o.target, o.parent, a, labels)
	})
	if err != nil {
		return err
	}
	if o.fromBuildKit {
		s.advice.Do(func() { logrus.Info(exportAdvice) })
	}
	if accepted.Layer().IsLazy() {
		logrus.Infof("layer %s is lazy", o.blob)
	} else {
		logrus.Infof("layer %s is streamed: %s", o.blob, accepted.WhyNotLazy)
	}
	return nil
}

// findTarget returns the existing snapshot that the client would use as the offer's target.
func (s *Snapshotter) findTarget(ctx context.Context, o offer) (existing snapshots.Info, found bool) {
	_ = s.Walk(ctx, func(_ context.Context, info snapshots.Info) error { // the commit reports any failure
		isTarget := info.Parent == o.parent && info.Labels[snapshots.LabelSnapshotRef] == o.target
		if !found && isTarget && info.Kind == snapshots.KindCommitted {
			existing, found = info, true
		}
		return nil
	})
	return existing, found
}

// describe combines the client's offer with the manifest's description of the layer.
func (s *Snapshotter) describe(o offer, listed stores.Layer) snapshot.Offer {
	described := snapshot.Offer{
		Name: o.target, Parent: o.parent, Layer: chunked.Describe(listed.Descriptor, listed.DiffID),
		HintedTOCDigest: o.tocDigest, ChecksEachUser: true,
	}
	if described.Layer.HasIndex() && !o.fromBuildKit && !s.options.TrustDiffIDs {
		described.WhyNotLazy = "containerd shares it by its diff ID, which only a download can verifyDiffID; see --trust-diff-ids"
	}
	return described
}

// anticipate starts fetching all the layers that the client is about to offer, because the client offers them only
// one at a time.
func (s *Snapshotter) anticipate(o offer, first layer.Layer) {
	if _, underWay := s.anticipated.Load(o.blob); underWay {
		return
	}
	chain := layer.Chain{first}
	for _, blob := range o.above {
		listed, ok := s.origins.known(o.reference, blob)
		if !ok || !manifests.IsTar(listed.Descriptor) {
			break
		}
		chain = append(chain, s.describe(o, listed).Preferred())
	}
	for _, l := range chain {
		s.anticipated.Store(l.Blob, struct{}{})
	}
	// Ignore errors here. Each layer's failure is reported when the client offers that layer.
	go func() {
		_ = s.server.Anticipate(s.background, chain)
		for _, l := range chain {
			s.anticipated.Delete(l.Blob)
		}
	}()
	if o.parent == "" {
		go func() {
			_, _ = s.server.Open(s.background, chain) // builds the trees while the client records the layers
			_, _ = s.server.Prefetch(s.background, chain, prefetch.StartupFiles)
		}()
	}
}
