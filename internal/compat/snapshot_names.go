package compat

import (
	"path"

	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
)

// IsLayerSnapshot reports whether a snapshot is named after a chain ID. The snapshot of a step's result is not.
func IsLayerSnapshot(name string) bool { return chainIDOf(name) != "" }

// IsNamedAfter reports whether a snapshot's name is the chain ID computed from parent and claims. parent is empty for a
// base layer. A layer's claims are its diff ID and, if it has one, its toc.digest. containerd and BuildKit v0.27.0 use
// only the diff ID.
func IsNamedAfter(name, parent string, claims ...digest.Digest) bool {
	want := identity.ChainID(claims)
	if parent != "" {
		want = identity.ChainID([]digest.Digest{chainIDOf(parent), want})
	}
	return (parent == "" || IsLayerSnapshot(parent)) && IsLayerSnapshot(name) && chainIDOf(name) == want
}

// chainIDOf drops the namespace and the number that containerd puts before a name.
func chainIDOf(name string) digest.Digest {
	if chainID, ok := bksnapshot.ParseLayerSnapshotID(path.Base(name)); ok {
		return chainID
	}
	return ValidDigest(path.Base(name))
}
