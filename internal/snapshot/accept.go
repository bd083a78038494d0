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
	// Name is what the snapshot will be shared under, with every build that computes the same.
	// Parent is such a name too.
	Name, Parent string
	// Layer is what we found in the manifest. Without a diff ID, it can only be lazy.
	Layer layer.Description
	// HintedTOCDigest is the index that the client says it expects, if it says so.
	HintedTOCDigest digest.Digest
	// WhyNotLazy, unless it is empty, keeps a layer that has an index from being lazy.
	WhyNotLazy string
	// ChecksEachUser is the caller's promise to check every user of a lazy snapshot whose
	// name does not cover its index. Without it, such an offer is declined.
	ChecksEachUser bool
}

// Acceptance is a way to serve an offer. Only [Offer.Accept] makes one, and no snapshot is mounted without one.
type Acceptance struct {
	layer layer.Layer
	// WhyNotLazy goes with a streamed layer.
	WhyNotLazy string
	// NeedsUserChecks is set for a lazy layer whose name does not cover its index.
	NeedsUserChecks bool
}

// Layer is how it will be read.
func (a Acceptance) Layer() layer.Layer { return a.layer }

// Labels ask [Snapshotter.Prepare] to make the snapshot name, through any snapshotter above it.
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

// Accept is the one path by which a layer comes to be mounted. If the offer is safe, it calls begin,
// and then commit for each way to serve it until one works. As containerd's protocol for remote snapshots
// has it, commit succeeds by returning ErrAlreadyExists. An error says why the layer has to be extracted.
func (o Offer) Accept(table *layer.Table, begin func(), commit func(Acceptance) error) (Acceptance, error) {
	accepted, err := o.check()
	if err != nil {
		return Acceptance{}, err
	}
	begin()
	defer func(start time.Time) { table.Waited(o.Layer.Blob, time.Since(start)) }(time.Now())
	err = commit(accepted)
	if failure := layer.ErrorIn(err); failure != nil && o.Layer.DiffID != "" && (failure.Fault == layer.UnsupportedIndex || failure.Fault == layer.Disproved) {
		accepted = Acceptance{layer: o.Layer.Streamed(), WhyNotLazy: failure.Error()}
		err = commit(accepted)
	}
	if !errdefs.IsAlreadyExists(err) {
		return Acceptance{}, cmp.Or(err, errors.New("the snapshotter made an ordinary snapshot"))
	}
	table.Accepted(accepted.layer, accepted.WhyNotLazy)
	return accepted, nil
}

// check keeps one build from poisoning another's layers. A snapshot is shared by its name, so the
// name must cover what we verify: the diff ID of a streamed layer, and the index of a lazy one.
func (o Offer) check() (Acceptance, error) {
	if o.Parent != "" && !compat.IsLayerSnapshot(o.Parent) {
		return Acceptance{}, errParentBuiltHere
	}
	l, diffID := o.Preferred(), o.Layer.DiffID
	switch {
	case l.IsStreamed() && diffID != "" && MatchesDiffID(o.Name, o.Parent, diffID, o.HintedTOCDigest):
		return Acceptance{layer: l, WhyNotLazy: cmp.Or(o.WhyNotLazy, "it has no zstd:chunked index")}, nil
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

// MatchesDiffID reports whether a tar with that diff ID is what a snapshot's name promises.
func MatchesDiffID(name, parent string, diffID, tocDigest digest.Digest) bool {
	return compat.IsNamedAfter(name, parent, diffID) || compat.IsNamedAfter(name, parent, diffID, tocDigest)
}
