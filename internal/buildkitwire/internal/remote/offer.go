package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/snapshotters"
	"github.com/containerd/errdefs"
	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/manifests"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/snapshotter"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/stores"
)

// exportAdvice is all that can be done here about a loss that BuildKit does not report.
const exportAdvice = "a cache export keeps the steps that run on these layers only with compression=zstd,force-compression=true, " +
	"and only in stages that the target is built FROM"

// offer is a client's request to make the snapshot target without extraction.
type offer struct {
	key, parent, target string
	fromBuildKit        bool
	claim
	upcoming []string // this blob, and those above it
}

// claim is what a client's labels say of a layer. Any part may be missing.
type claim struct {
	reference string
	blob      digest.Digest
	tocDigest digest.Digest
}

func claimOf(labels map[string]string) claim {
	first := func(keys ...string) (value string) {
		for _, key := range keys {
			if values := snapshotter.Hints(labels, key); len(values) > 0 {
				return values[0]
			}
		}
		return ""
	}
	c := claim{reference: first(snapshotter.HintPrefix+"reference", snapshotters.TargetRefLabel)}
	c.blob, _ = parseOrEmpty(first(snapshotter.HintPrefix+"digest", snapshotters.TargetLayerDigestLabel))
	c.tocDigest, _ = parseOrEmpty(first(estargz.TOCJSONDigestAnnotation))
	return c
}

func parseOrEmpty(text string) (digest.Digest, bool) {
	parsed, err := digest.Parse(text)
	if err != nil {
		return "", false
	}
	return parsed, true
}

func newOffer(key, parent string, labels map[string]string) offer {
	return offer{
		key: key, parent: parent, target: labels[snapshots.LabelSnapshotRef], claim: claimOf(labels),
		fromBuildKit: strings.HasPrefix(path.Base(key), "tmp-"), // no annotation can forge a key
		upcoming:     strings.Split(cmp.Or(labels[snapshotter.HintPrefix+"layers"], labels[snapshotters.TargetImageLayersLabel]), ","),
	}
}

func (o offer) describe() string { return cmp.Or(o.blob.String(), fmt.Sprintf("%.200q", o.target)) }

// accept returns nil once the target exists, and otherwise why the layer has to be extracted.
func (s *Snapshotter) accept(ctx context.Context, o offer) error {
	if existing, found := s.findTarget(ctx, o); found {
		if !o.fromBuildKit {
			o.claim = claim{} // it will never ask again, so no claim of its own will do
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
	choices, err := s.choicesFor(o, listed)
	if err != nil {
		return err
	}
	s.anticipate(o, choices.First())
	whyNotLazy, err := choices.Serve(s.options.Ledger, func(layer mountserver.Layer) error {
		labels := map[string]string{snapshots.LabelSnapshotRef: o.target, originLabel: originFormat + o.reference}
		if layer.IsLazy() && !isNamedAfter(o.target, o.parent, listed.DiffID, layer.Index.TOCDigest) {
			labels[snapshotter.RemoteLabel] = "lazylayer" // so that every user is checked
		}
		// The key makes the name unique: another namespace may have this target on another parent.
		return s.CommitLayer(ctx, o.key, o.key+"/"+o.target, o.parent, layer, labels)
	})
	if !errdefs.IsAlreadyExists(err) {
		return err
	}
	if o.fromBuildKit {
		s.advice.Do(func() { logrus.Info(exportAdvice) })
	}
	if whyNotLazy == "" {
		logrus.Infof("layer %s is lazy", o.blob)
	} else {
		logrus.Infof("layer %s is streamed: %s", o.blob, whyNotLazy)
	}
	return nil
}

// findTarget returns the snapshot that the client would take for its target.
func (s *Snapshotter) findTarget(ctx context.Context, o offer) (existing snapshots.Info, found bool) {
	_ = s.Walk(ctx, func(_ context.Context, info snapshots.Info) error { // a failure shows again at the commit
		if !found && info.Kind == snapshots.KindCommitted && info.Parent == o.parent && info.Labels[snapshots.LabelSnapshotRef] == o.target {
			existing, found = info, true
		}
		return nil
	})
	return existing, found
}

func (s *Snapshotter) choicesFor(o offer, listed stores.Layer) (snapshotter.Choices, error) {
	if !manifests.IsTar(listed.Descriptor) || strings.HasPrefix(listed.ImagePlatform, "windows/") {
		return snapshotter.Choices{}, errors.New("it is not a plain tar of a Linux image")
	}
	choices := s.waysToServe(o, listed)
	if o.tocDigest != "" && choices.Lazy.IsLazy() && o.tocDigest != choices.Lazy.Index.TOCDigest {
		return choices, errors.New("it was described twice, with different digests")
	}
	if listed.DiffID == "" { // its tag has moved on, and only the labels are left
		choices.Streamed = mountserver.Layer{}
		if !choices.Lazy.IsLazy() {
			return choices, fmt.Errorf("%s no longer lists it", o.reference)
		}
		return choices, nil
	}
	return choices, checkName(o.target, o.parent, listed.DiffID, o.tocDigest)
}

func (s *Snapshotter) waysToServe(o offer, listed stores.Layer) snapshotter.Choices {
	choices := snapshotter.Choices{Streamed: mountserver.Layer{Blob: listed.Digest, Index: index.Ref{BlobSize: listed.Size}, DiffID: listed.DiffID}}
	switch ref, indexed := chunked.RefOf(listed.Descriptor); {
	case !indexed:
		choices.WhyNotLazy = snapshotter.NoIndex
	case !o.fromBuildKit && !s.options.TrustDiffIDs:
		choices.WhyNotLazy = "containerd shares it by its diff ID, which only a download can prove; see --trust-diff-ids"
	default:
		choices.Lazy = mountserver.Layer{Blob: listed.Digest, Index: ref, Profile: chunked.ProfileOf(listed.Descriptor)}
	}
	return choices
}

// anticipate starts on all the layers that the client is about to offer, one by one.
func (s *Snapshotter) anticipate(o offer, first mountserver.Layer) {
	if _, underWay := s.anticipated.Load(o.blob); underWay {
		return
	}
	chain := mountserver.Chain{first}
	for _, blob := range o.upcoming[1:] {
		listed, ok := s.origins.known(o.reference, digest.Digest(blob))
		if !ok || !manifests.IsTar(listed.Descriptor) {
			break
		}
		chain = append(chain, s.waysToServe(o, listed).First())
	}
	for _, layer := range chain {
		s.anticipated.Store(layer.Blob, struct{}{})
	}
	// Each layer's own turn reports a failure.
	go func() {
		_ = s.server.Anticipate(s.life, chain)
		for _, layer := range chain {
			s.anticipated.Delete(layer.Blob)
		}
	}()
	if o.parent == "" {
		go func() {
			_, _ = s.server.Open(s.life, chain) // builds the trees while the client records the layers
			_ = s.server.Prefetch(s.life, chain, mountserver.StartupFiles)
		}()
	}
}
