// Package layer says what a layer is, what state it is in, and how it can fail.
//
// A [Layer] is a value that says how to read a layer. The [Table] holds each layer's state, which only the
// Table's methods change. An [Error] keeps its meaning from a blob's source, through the FUSE server, to the
// end of a build.
package layer

import (
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/index"
)

// Kind is how a layer's files are read.
type Kind string

// The kinds. FUSE serves the first two.
const (
	// KindLazy is a lazy layer, which is read in chunks using its index.
	KindLazy Kind = "lazy"
	// KindStreamed is a streamed layer, which is downloaded whole and read from its tar.
	KindStreamed Kind = "streamed"
	// KindDirectory is an extracted layer. It is in a chain only because other layers are stacked on it.
	KindDirectory Kind = "directory"
)

// Layer says how to read a layer. Make one with [Description.Lazy], [Description.Streamed] or [InDirectory].
type Layer struct {
	Kind Kind
	Blob digest.Digest
	// Index has only its BlobSize if the layer is streamed.
	Index index.Ref
	// DiffID is what a streamed layer's tar must hash to.
	DiffID digest.Digest
	// Tar is where a streamed layer's tar is kept between runs of the FUSE server.
	Tar string
	// Profile lists the chunks of a lazy layer that are worth prefetching.
	Profile string
	// IsPack is set for a cache mount's pack, of which only the chunks are needed.
	IsPack bool
	// Dir holds the files of a KindDirectory.
	Dir string
}

// InDirectory returns a layer that has been extracted to dir.
func InDirectory(dir string) Layer { return Layer{Kind: KindDirectory, Dir: dir} }

// IsLazy reports whether the layer is read by its index.
func (l Layer) IsLazy() bool { return l.Kind == KindLazy }

// IsStreamed reports whether the layer is downloaded whole.
func (l Layer) IsStreamed() bool { return l.Kind == KindStreamed }

// Size returns the size of the blob.
func (l Layer) Size() int64 { return l.Index.BlobSize }

// Identity returns the layer without the fields that are only hints, so that two layers can be compared.
func (l Layer) Identity() Layer {
	l.Index.TailSize, l.Tar, l.Profile, l.IsPack = 0, "", "", false
	return l
}

// Chain is a stack of layers, lowest first.
type Chain []Layer

// Has reports whether one of the chain's layers has the given blob.
func (c Chain) Has(blob digest.Digest) bool {
	return slices.ContainsFunc(c, func(l Layer) bool { return l.Blob == blob })
}

// Description is what an image or a cache claims about a layer. None of it is verified.
type Description struct {
	Blob digest.Digest
	// Index has only its BlobSize if the descriptor names no index.
	Index   index.Ref
	DiffID  digest.Digest
	Profile string
}

// HasIndex reports whether the layer can be lazy.
func (d Description) HasIndex() bool { return d.Index.TOCDigest != "" }

// Lazy returns the layer as a lazy layer, read using its index.
func (d Description) Lazy() Layer {
	return Layer{Kind: KindLazy, Blob: d.Blob, Index: d.Index, Profile: d.Profile}
}

// Streamed returns the layer as a streamed layer, read without an index.
func (d Description) Streamed() Layer {
	return Layer{Kind: KindStreamed, Blob: d.Blob, Index: index.Ref{BlobSize: d.Index.BlobSize}, DiffID: d.DiffID}
}

// Preferred returns a lazy layer if there is an index, and a streamed layer otherwise.
func (d Description) Preferred() Layer {
	if d.HasIndex() {
		return d.Lazy()
	}
	return d.Streamed()
}

// Part is a range of a layer's blob.
type Part struct{ Offset, Length int64 }

// End returns the offset just after the part.
func (p Part) End() int64 { return p.Offset + p.Length }
