package fs

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/internal/acl"
	"github.com/lazylayer/lazylayer/index"
)

func isACL(xattr index.Xattr) bool {
	return xattr.Name == acl.AccessXattr || xattr.Name == acl.DefaultXattr
}

// setACL sets an ACL as setxattr does, but leaves the mode alone, because a chmod always follows.
func (n *node) setACL(xattr index.Xattr, host host) error {
	rules, err := acl.Parse(xattr.Value)
	switch {
	case errors.Is(err, acl.ErrVersion):
		return nil // containerd's Apply ignores attributes that are not supported
	case err != nil:
		return err
	case slices.ContainsFunc(rules, func(r acl.Rule) bool {
		return r.Tag == acl.NamedUser && !host.canOwn(r.ID, 0) || r.Tag == acl.NamedGroup && !host.canOwn(0, r.ID)
	}):
		return errors.New("the ACL names an ID outside the user namespace")
	case n.is(unix.S_IFLNK):
	case len(rules) == 0:
		n.removeXattr(xattr.Name)
	case xattr.Name == acl.DefaultXattr && n.dir == nil:
		return errors.New("only a directory can have a default ACL")
	default:
		n.setXattr(index.Xattr{Name: xattr.Name, Value: rules.Encode()})
	}
	return nil
}

// inheritACLs gives a new node the default ACL of its parent directory. The caller must call chmod afterwards.
func (n *node) inheritACLs(parent *node) {
	value, ok := parent.xattr(acl.DefaultXattr)
	if !ok || n.is(unix.S_IFLNK) {
		return
	}
	n.setXattr(index.Xattr{Name: acl.AccessXattr, Value: value})
	if n.dir != nil {
		n.setXattr(index.Xattr{Name: acl.DefaultXattr, Value: value})
	}
}

// chmod sets the mode, and updates the three rules of the access ACL that mirror the mode.
func (a *attributes) chmod(mode uint32) {
	a.mode = a.mode&unix.S_IFMT | mode&^unix.S_IFMT
	value, ok := a.xattr(acl.AccessXattr)
	if !ok {
		return
	}
	rules, _ := acl.Parse(value) // setACL or the kernel has already validated the value
	if rules.OnlyRepeatsMode() {
		a.removeXattr(acl.AccessXattr)
		return
	}
	rules.SetMode(mode)
	a.setXattr(index.Xattr{Name: acl.AccessXattr, Value: rules.Encode()})
}
