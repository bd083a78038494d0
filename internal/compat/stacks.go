package compat

import (
	"cmp"
	"context"
	"slices"

	"github.com/moby/buildkit/cache"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
)

// Stack is the key by which BuildKit finds the record of a chain of layers. The zero Stack has no layers.
type Stack struct{ blobChainID, chainID digest.Digest }

// With returns the stack that has one more layer. tocDigest is empty for a layer that was made
// here or pulled without an index, and for all layers of a worker that is not lazy.
func (s Stack) With(blob, diffID, tocDigest digest.Digest) Stack {
	return Stack{chainOf(s.blobChainID, chainOf(blob, diffID)), chainOf(s.chainID, chainOf(diffID, tocDigest))}
}

func chainOf(lower, upper digest.Digest) digest.Digest {
	if lower == "" || upper == "" {
		return cmp.Or(lower, upper)
	}
	return identity.ChainID([]digest.Digest{lower, upper})
}

// HasRecord reports whether BuildKit would reuse an existing record for the stack. That record may be a merge.
func (s Stack) HasRecord(ctx context.Context, records cache.MetadataStore) bool {
	found, _ := records.Search(ctx, blobChainIndex+s.blobChainID.String(), false) // after an error, BuildKit makes a new record
	isSameChain := func(record cache.RefMetadata) bool { return record.GetString(chainKey) == s.chainID.String() }
	return slices.ContainsFunc(found, isSameChain)
}
