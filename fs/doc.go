// Package fs presents indexed layers as a read-only filesystem. [Stack] builds
// the directory that extraction would have left for overlayfs, [Merge] builds
// an image's root, and [Mount] serves either through FUSE.
//
// A stacked tree is exact or it is refused: where a tar does something whose extracted
// result we cannot vouch for, the error wraps [index.ErrUnsupported].
//
// A process that reads its own mount can deadlock in the Go runtime, and can be
// unkillable afterwards. Serve from a process that does nothing else.
package fs
