package snapshot

import (
	"cmp"
	"errors"
	"time"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
)

var (
	errParentBuiltHere = errors.New("the layer below it was built here")
	errDescribedTwice  = errors.New("it was described twice, with different digests")
)

// Offer is a client's request to make a snapshot from a layer, without extracting it.
type Offer struct {
	// Name is the name of the snapshot. All builds that compute the same name share the snapshot. Parent is the name
	// of the parent snapshot.
	Name, Parent string
	// Layer describes the layer as the manifest lists it. A layer without a diff ID can be lazy, but not streamed.
	Layer layer.Description
	// HintedTOCDigest is the digest of the index that the client expects, or empty if the client does not say.
	HintedTOCDigest digest.Digest
	// WhyNotLazy, if not empty, is a reason not to mount the layer lazily even if it has an index.
	WhyNotLazy string
	// ChecksEachUser means that the caller will check every user of a lazy snapshot whose name is not derived from
	// its index. Without this promise, an offer of such a snapshot is declined.
	ChecksEachUser bool
}

// Acceptance says how an accepted offer is served. Only [Offer.Accept] creates an Acceptance, and no snapshot is
// mounted without one.
type Acceptance struct {
	layer layer.Layer
	// WhyNotLazy is set for a streamed layer, and says why the layer is not lazy.
	WhyNotLazy string
	// NeedsUserChecks is set for a lazy layer whose snapshot name is not derived from its index.
	NeedsUserChecks bool
}

// Layer returns the layer in the form in which it will be read.
func (a Acceptance) Layer() layer.Layer { return a.layer }

// Labels returns the labels that make [Snapshotter.Prepare] create the named snapshot. They also work through any
// snapshotter that wraps this one.
func (a Acceptance) Labels(name string) snapshots.Opt {
	return snapshots.WithLabels(map[string]string{snapshots.LabelSnapshotRef: name, layerLabel: formatLayerLabel(a.layer)})
}

// Preferred is the layer that Accept tries first.
func (o Offer) Preferred() layer.Layer {
	if o.WhyNotLazy != "" {
		return o.Layer.Streamed()
	}
	return o.Layer.Preferred()
}

// Accept decides whether and how a layer is mounted. Every mounted layer goes through it. If the offer is safe,
// Accept calls begin, and then calls commit for each way to serve the layer until one works. commit signals success
// by returning ErrAlreadyExists, as in containerd's protocol for remote snapshots. An error from Accept says why the
// layer has to be extracted.
func (o Offer) Accept(table *layer.Table, begin func(), commit func(Acceptance) error) (Acceptance, error) {
	accepted, err := o.check()
	if err != nil {
		return Acceptance{}, err
	}
	begin()
	defer func(start time.Time) { table.Waited(o.Layer.Blob, time.Since(start)) }(time.Now())
	err = commit(accepted)
	if fault := layer.FaultOf(err); o.Layer.DiffID != "" && (fault == layer.UnsupportedIndex || fault == layer.Disproved) {
		accepted = Acceptance{layer: o.Layer.Streamed(), WhyNotLazy: layer.ErrorIn(err).Error()}
		err = commit(accepted)
	}
	if !errdefs.IsAlreadyExists(err) {
		return Acceptance{}, cmp.Or(err, errors.New("the snapshotter made an ordinary snapshot"))
	}
	table.Accepted(accepted.layer, accepted.WhyNotLazy)
	return accepted, nil
}

// check keeps one build from poisoning another build's layers. Builds share a snapshot by name, so the name must be
// derived from the digest that we verify: the diff ID for a streamed layer, and the index's digest for a lazy layer.
func (o Offer) check() (Acceptance, error) {
	if o.Parent != "" && !compat.IsLayerSnapshot(o.Parent) {
		return Acceptance{}, errParentBuiltHere
	}
	l, diffID := o.Preferred(), o.Layer.DiffID
	switch {
	case l.IsStreamed() && diffID != "" && MatchesDiffID(o.Name, o.Parent, diffID, o.HintedTOCDigest):
		return Acceptance{layer: l, WhyNotLazy: cmp.Or(o.WhyNotLazy, HasNoIndex)}, nil
	case l.IsStreamed(), o.HintedTOCDigest != "" && o.HintedTOCDigest != l.Index.TOCDigest:
		return Acceptance{}, errDescribedTwice
	case compat.IsNamedAfter(o.Name, o.Parent, diffID, l.Index.TOCDigest):
		return Acceptance{layer: l}, nil
	case o.ChecksEachUser && (diffID == "" || compat.IsNamedAfter(o.Name, o.Parent, diffID)):
		return Acceptance{layer: l, NeedsUserChecks: true}, nil
	default:
		return Acceptance{}, errDescribedTwice
	}
}

// MatchesDiffID reports whether a snapshot's name matches a tar with the given diff ID.
func MatchesDiffID(name, parent string, diffID, tocDigest digest.Digest) bool {
	return compat.IsNamedAfter(name, parent, diffID) || compat.IsNamedAfter(name, parent, diffID, tocDigest)
}

// HasNoIndex is the usual reason why a layer is streamed.
const HasNoIndex = "it has no zstd:chunked index"
