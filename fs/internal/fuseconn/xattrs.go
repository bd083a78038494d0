package fuseconn

import (
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/lazylayer/lazylayer/index"
)

// ListXattrs answers listxattr.
func ListXattrs(dest []byte, xattrs []index.Xattr) (uint32, fuse.Status) {
	var names []byte
	for _, xattr := range xattrs {
		names = append(append(names, xattr.Name...), 0)
	}
	return SizedReply(dest, string(names))
}

// SizedReply answers a request whose caller may only be asking for the size of the value.
func SizedReply(dest []byte, value string) (uint32, fuse.Status) {
	if copy(dest, value) < len(value) {
		return uint32(len(value)), fuse.ERANGE
	}
	return uint32(len(value)), fuse.OK
}
