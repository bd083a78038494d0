// Package fetch reads ranges of a blob from a registry or a file. It retries and merges requests, reads ahead,
// and keeps the chunks in a chunk cache on disk.
//
// A [Source] returns unverified bytes. A [Reader] returns only bytes that its [Layout] has verified. Chunks are
// stored as they arrive, and decoded and verified when they are read.
package fetch
