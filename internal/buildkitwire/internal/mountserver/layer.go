package mountserver

import (
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
)

// Layer says how to read a layer: by its index, by streaming its blob, or from
// the directory that it was extracted to.
type Layer struct {
	Blob digest.Digest
	// Index has only its BlobSize if the layer is streamed.
	Index index.Ref
	// DiffID is set if the layer is streamed, and is what its tar must hash to.
	DiffID digest.Digest
	// Extracted is the directory of a layer that is only there to be built on.
	Extracted string

	// Tar is where a streamed layer's tar is kept between lives of the child.
	Tar string
	// Profile is prefetched by [Client.Anticipate].
	Profile fetch.Profile
}

// IsLazy reports whether the layer is read by its index.
func (l Layer) IsLazy() bool { return l.Index.TOCDigest != "" }

// IsStreamed reports whether the layer is downloaded whole.
func (l Layer) IsStreamed() bool { return l.DiffID != "" }

// way is empty for an extracted layer.
func (l Layer) way() ledger.Way {
	switch {
	case l.IsLazy():
		return ledger.Lazy
	case l.IsStreamed():
		return ledger.Streamed
	}
	return ""
}

// key leaves out the hints, which do not change what the layer is.
func (l Layer) key() Layer {
	l.Index.TailSize, l.Tar, l.Profile = 0, "", ""
	return l
}

// Chain is a stack of layers, lowest first.
type Chain []Layer
