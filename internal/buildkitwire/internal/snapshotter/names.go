package snapshotter

import (
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
)

// ChainID is what a snapshot is named after: the chain ID below it, which is empty
// for a base, and what its own layer claims to be.
func ChainID(below digest.Digest, claims ...digest.Digest) digest.Digest {
	if below == "" {
		return identity.ChainID(claims)
	}
	return identity.ChainID([]digest.Digest{below, identity.ChainID(claims)})
}
