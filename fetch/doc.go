// Package fetch gets the bytes of a blob: ranges from a registry or a file,
// retried, merged, read ahead, and kept in a chunk cache on disk.
//
// A [Source] returns unverified bytes. A [Reader] returns only bytes that its
// [Layout] has verified. Chunks are stored as they arrive, and decoded and
// verified when they are read.
package fetch
