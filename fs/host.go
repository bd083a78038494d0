package fs

import (
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/moby/sys/user"
	"github.com/moby/sys/userns"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/util/overlayfs"
)

// host holds the properties of this process that affect the result of an extraction.
type host struct {
	rootless   bool
	uids, gids []user.IDMap
	// checkLabel returns an error if an attribute under "security." cannot be set.
	checkLabel func(index.Xattr) error
}

var currentHost = sync.OnceValues(func() (h host, err error) {
	h.checkLabel = tryLabel
	h.rootless = userns.RunningInUserNS()
	if !h.rootless {
		return h, nil
	}
	h.uids, err = user.CurrentProcessUIDMap()
	if err == nil {
		h.gids, err = user.CurrentProcessGIDMap()
	}
	if err != nil {
		return h, fmt.Errorf("reading the user namespace's IDs: %w", err)
	}
	return h, nil
})

// usualHost returns a typical host, for predicting the result in another process whose properties are unknown.
func usualHost(rootless bool) host {
	ids := []user.IDMap{{Count: 1 + 65536}}
	return host{rootless, ids, ids, func(label index.Xattr) error {
		if rootless && label.Name != "security.selinux" { // SELinux may let any owner set its label
			return errors.New("only root can set it")
		}
		return nil
	}}
}

// tryLabel tries to set the label on an in-memory file, because the kernel's security modules decide who may
// set which value.
func tryLabel(label index.Xattr) error {
	file, err := unix.MemfdCreate("label", unix.MFD_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("memfd_create", err)
	}
	defer unix.Close(file)
	return os.NewSyscallError("setxattr", unix.Fsetxattr(file, label.Name, []byte(label.Value), 0))
}

func (h host) canOwn(uid, gid uint32) bool {
	mapped := func(ranges []user.IDMap, id int64) bool {
		return slices.ContainsFunc(ranges, func(r user.IDMap) bool { return r.ID <= id && id < r.ID+r.Count })
	}
	return !h.rootless || mapped(h.uids, int64(uid)) && mapped(h.gids, int64(gid))
}

// CheckOwners returns an error unless this process can give files to each of the users, with their groups.
func CheckOwners(owners iter.Seq2[uint32, uint32]) error {
	h, err := currentHost()
	for uid, gid := range owners {
		if err == nil && !h.canOwn(uid, gid) {
			return fmt.Errorf("the owner %d:%d is outside the user namespace", uid, gid)
		}
	}
	return err
}

func (h host) overlayPrefix() string { return overlayfs.Prefix(h.rootless) }

func (h host) opaqueXattr() string { return h.overlayPrefix() + "opaque" }

// isOverlays reports whether an attribute belongs to overlayfs, which hides it and leaves it out of a copy-up.
func (h host) isOverlays(xattr index.Xattr) bool {
	kind, ok := strings.CutPrefix(xattr.Name, h.overlayPrefix())
	return ok && !strings.HasPrefix(kind, overlayfs.Escape)
}

// changesLookups reports whether an attribute makes overlayfs find files in a way that a Tree does not
// reproduce. The other overlayfs attributes, such as "origin" and "impure", have no effect in a lower layer.
func (h host) changesLookups(xattr index.Xattr, inBaseLayer bool) bool {
	kind, ok := strings.CutPrefix(xattr.Name, h.overlayPrefix())
	return ok && (kind == "metacopy" || kind == "whiteout" || kind == "redirect" && !inBaseLayer)
}

func isTrusted(xattr index.Xattr) bool { return strings.HasPrefix(xattr.Name, "trusted.") }
