// Package fs presents indexed layers as a read-only filesystem. [Stack] builds the directory that extraction
// would have left for overlayfs, [Merge] builds an image's root, and [Mount] serves either through FUSE.
//
// A stacked tree matches the extracted layer exactly. If the package cannot be sure what extracting a tar would
// produce, it returns an error that wraps [index.ErrUnsupported].
//
// A process that reads its own mount can deadlock in the Go runtime, and can be unkillable afterwards. Serve
// from a process that does nothing else.
package fs
