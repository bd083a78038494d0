package snapshot

import (
	"errors"
	"testing"

	"github.com/containerd/errdefs"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
)

func TestAccept(t *testing.T) {
	diffID, toc, other := digest.FromString("tar"), digest.FromString("index"), digest.FromString("other")
	named := func(claims ...digest.Digest) string { return bksnapshot.LayerSnapshotID(identity.ChainID(claims)) }
	indexed := layer.Description{Blob: "sha256:aa", Index: index.Ref{TOCDigest: toc, BlobSize: 1}, DiffID: diffID}
	plain, unlisted := indexed, indexed
	plain.Index.TOCDigest, unlisted.DiffID = "", ""

	for name, c := range map[string]struct {
		offer     Offer
		lazyFault layer.Fault
		want      layer.Kind // empty if it is declined
		checks    bool
	}{
		"named after its index":           {offer: Offer{Name: named(diffID, toc), Layer: indexed}, want: layer.KindLazy},
		"named after another index":       {offer: Offer{Name: named(diffID, other), Layer: indexed, ChecksEachUser: true}},
		"named after its diff ID alone":   {offer: Offer{Name: named(diffID), Layer: indexed}},
		"the same, with checks":           {offer: Offer{Name: named(diffID), Layer: indexed, ChecksEachUser: true}, want: layer.KindLazy, checks: true},
		"the same, as containerd has it":  {offer: Offer{Name: "default/7/" + diffID.String(), Layer: indexed, WhyNotLazy: "unproved"}, want: layer.KindStreamed},
		"hinted at with another index":    {offer: Offer{Name: named(diffID), Layer: indexed, HintedTOCDigest: other, ChecksEachUser: true}},
		"plain":                           {offer: Offer{Name: named(diffID), Layer: plain}, want: layer.KindStreamed},
		"plain, under another's name":     {offer: Offer{Name: named(other), Layer: plain}},
		"plain, with a misplaced index":   {offer: Offer{Name: named(diffID, other), Layer: plain, HintedTOCDigest: other}, want: layer.KindStreamed},
		"on a step's result":              {offer: Offer{Name: named(diffID, toc), Parent: "random", Layer: indexed}},
		"on another parent":               {offer: Offer{Name: named(diffID, toc), Parent: named(other), Layer: indexed}},
		"without a diff ID":               {offer: Offer{Name: named(other), Layer: unlisted}},
		"the same, and checked":           {offer: Offer{Name: named(other), Layer: unlisted, ChecksEachUser: true}, want: layer.KindLazy, checks: true},
		"the same, with a useless index":  {offer: Offer{Name: named(other), Layer: unlisted, ChecksEachUser: true}, lazyFault: layer.UnsupportedIndex},
		"with an index past a limit":      {offer: Offer{Name: named(diffID, toc), Layer: indexed}, lazyFault: layer.UnsupportedIndex, want: layer.KindStreamed},
		"with an index that has lied":     {offer: Offer{Name: named(diffID, toc), Layer: indexed}, lazyFault: layer.Disproved, want: layer.KindStreamed},
		"with entries that FUSE declines": {offer: Offer{Name: named(diffID, toc), Layer: indexed}, lazyFault: layer.Unsupported},
	} {
		table := layer.NewTable()
		var made layer.Kind
		accepted, err := c.offer.Accept(table, func() {}, func(a Acceptance) error {
			if a.Layer().IsLazy() && c.lazyFault != "" {
				return &layer.Error{Fault: c.lazyFault, Err: errors.New("a cause")}
			}
			made = a.Layer().Kind
			return errdefs.ErrAlreadyExists
		})
		require.Equal(t, c.want, made, name)
		require.Equal(t, c.want != "", err == nil, "%s: %v", name, err)
		require.Equal(t, c.checks, accepted.NeedsUserChecks, name)
		require.Equal(t, c.want == layer.KindStreamed, accepted.WhyNotLazy != "", name)
		if c.want != "" {
			require.EqualValues(t, c.want, table.Report(t.Context()).Layers[0].State, name)
		}
	}
}
