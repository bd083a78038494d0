// Package index writes and reads zstd:chunked layers. Such a layer is an unchanged tar, cut into zstd frames
// that can each be fetched and verified alone. The package also reads the zstd:chunked layers of podman and
// stargz-snapshotter, and eStargz layers. It uses neither the network nor FUSE. docs/format.md describes the
// format.
//
// An index is only as trustworthy as the digest that it was opened with, and opening an index does not prove
// that it agrees with the tar. So if a layer was read through its index, never identify the layer by its diff
// ID alone.
package index
