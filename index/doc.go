// Package index writes and reads zstd:chunked layers: a tar, unchanged, cut
// into zstd frames that can each be fetched and verified alone. It also reads
// those of podman and stargz-snapshotter, and eStargz. It knows neither the
// network nor FUSE. docs/format.md describes the bytes.
//
// An index is only as trustworthy as the digest that it was opened with, and
// nothing here proves that it agrees with the tar. Never identify a layer
// that was read through its index by its diff ID alone.
package index
