package fs

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/util/overlayfs"
)

const capabilityXattr = "security.capability"

// setAttributes simulates Apply's chown, setxattr, chmod and utimes. For a hard link, they change the shared node.
func (x *extraction) setAttributes(n *node, entry *index.Entry) error {
	if !x.host.canOwn(entry.UID, entry.GID) {
		return fmt.Errorf("its owner %d:%d is outside the user namespace", entry.UID, entry.GID)
	}
	n.uid, n.gid = entry.UID, entry.GID
	if n.dir == nil && len(n.xattrs) > 0 {
		n.removeXattr(capabilityXattr) // chown removes file capabilities
	}
	for _, xattr := range entry.Xattrs {
		if err := x.applyXattr(n, xattr); err != nil && !x.lenient {
			return fmt.Errorf("it has the extended attribute %.200q: %w", xattr.Name, err)
		}
	}
	if !n.is(unix.S_IFLNK) {
		n.chmod(entry.Mode)
	}
	n.modTime, n.accessTime = entry.ModTime, entry.AccessTime
	return nil
}

// applyXattr stores an extended attribute. It drops an attribute that Apply or the kernel ignores, and returns
// an error for an attribute that the kernel would reject.
func (x *extraction) applyXattr(n *node, xattr index.Xattr) error {
	const maxValue, capabilityV2, capabilityV3 = 64 << 10, 20, 24
	namespace, rest, dotted := strings.Cut(xattr.Name, ".")
	switch {
	case namespace == "trusted" && dotted:
		return nil
	case rest == "" || checkName(xattr.Name) != nil || len(xattr.Value) > maxValue:
		return errors.New("its name or size is not valid")
	case isACL(xattr):
		return n.setACL(xattr, x.host)
	case xattr.Name == capabilityXattr:
		if len(xattr.Value) != capabilityV2 && len(xattr.Value) != capabilityV3 {
			return errors.New("its size is not valid")
		}
	case namespace == "security":
		if !x.allowedLabels[xattr] {
			if err := x.host.checkLabel(xattr); err != nil {
				return err
			}
			x.allowedLabels[xattr] = true
		}
	case namespace != "user" || n.dir == nil && !n.is(unix.S_IFREG):
		return nil // disk filesystems support no other attributes
	case strings.HasPrefix(xattr.Name, x.host.overlayPrefix()):
		return x.applyOverlayXattr(n, xattr)
	}
	n.setXattr(xattr)
	return nil
}

// applyOverlayXattr handles an attribute in the namespace that rootless overlayfs uses for itself.
func (x *extraction) applyOverlayXattr(n *node, xattr index.Xattr) error {
	if x.tree.parent == nil { // a base layer is written straight to its directory
		if x.host.changesLookups(xattr, true) {
			return errors.New("overlayfs would act on it")
		}
	} else {
		// Since Linux 6.7, overlayfs stores the attribute under an escaped name. Older kernels ignore the
		// attribute, but they also hide an escaped name, so escaping is right for both.
		prefix := x.host.overlayPrefix()
		xattr.Name = prefix + overlayfs.Escape + xattr.Name[len(prefix):]
		if len(xattr.Name) > unix.NAME_MAX {
			return nil
		}
	}
	n.setXattr(xattr)
	return nil
}

func (a *attributes) xattr(name string) (value string, ok bool) {
	for _, xattr := range a.xattrs {
		if xattr.Name == name {
			return xattr.Value, true
		}
	}
	return "", false
}

// removeXattrs and setXattr copy the slice before changing it, because a lower tree may share it.
func (a *attributes) removeXattrs(matches func(index.Xattr) bool) {
	a.xattrs = slices.DeleteFunc(slices.Clone(a.xattrs), matches)
}

func (a *attributes) removeXattr(name string) {
	a.removeXattrs(func(x index.Xattr) bool { return x.Name == name })
}

func (a *attributes) setXattr(xattr index.Xattr) {
	a.removeXattr(xattr.Name)
	a.xattrs = append(a.xattrs, xattr)
}
