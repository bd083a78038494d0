package fs

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lazylayer/lazylayer/index"
	"golang.org/x/sys/unix"
)

const capabilityXattr = "security.capability"

// setAttributes does what Apply's chown, setxattr, chmod and utimes do. For a
// hard link they reach the shared node.
func (x *extraction) setAttributes(n *node, entry *index.Entry) error {
	if !x.host.canOwn(entry.UID, entry.GID) {
		return fmt.Errorf("its owner %d:%d is outside the user namespace", entry.UID, entry.GID)
	}
	n.uid, n.gid = entry.UID, entry.GID
	if n.dir == nil && len(n.xattrs) > 0 {
		n.removeXattr(capabilityXattr) // chown drops it
	}
	for _, xattr := range entry.Xattrs {
		stored, err := isStored(n, xattr)
		if err != nil {
			return err
		}
		if stored {
			n.setXattr(xattr)
		}
	}
	if !n.is(unix.S_IFLNK) {
		n.mode = n.mode&unix.S_IFMT | entry.Mode
	}
	n.modTime, n.accessTime = entry.ModTime, entry.AccessTime
	return nil
}

// isStored reports whether extraction keeps an attribute. It refuses those that
// the kernel interprets or may reject: ACLs, labels and overlayfs's own.
func isStored(n *node, xattr index.Xattr) (bool, error) {
	const maxValue, capabilityV2, capabilityV3 = 64 << 10, 20, 24
	namespace, rest, dotted := strings.Cut(xattr.Name, ".")
	switch {
	case namespace == "trusted" && dotted:
		return false, nil
	case rest == "" || checkName(xattr.Name) != nil || len(xattr.Value) > maxValue:
	case xattr.Name == capabilityXattr:
		if len(xattr.Value) == capabilityV2 || len(xattr.Value) == capabilityV3 {
			return true, nil
		}
	case namespace == "user":
		if !strings.HasPrefix(rest, "overlay.") {
			return n.dir != nil || n.is(unix.S_IFREG), nil
		}
	case namespace != "security" && namespace != "system":
		return false, nil // Linux has no such namespace
	}
	return false, fmt.Errorf("it has the extended attribute %.200q", xattr.Name)
}

// removeXattr and setXattr copy the slice, which a lower tree may share.
func (a *attributes) removeXattr(name string) {
	a.xattrs = slices.DeleteFunc(slices.Clone(a.xattrs), func(x index.Xattr) bool { return x.Name == name })
}

func (a *attributes) setXattr(xattr index.Xattr) {
	a.removeXattr(xattr.Name)
	a.xattrs = append(a.xattrs, xattr)
}
