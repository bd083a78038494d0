package fs

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
)

const (
	accessACLXattr  = "system.posix_acl_access"
	defaultACLXattr = "system.posix_acl_default"
	aclVersion      = 2
)

// aclTag says who a rule applies to. A valid ACL lists its rules in ascending order of tag.
type aclTag uint16

const (
	aclOwner aclTag = 1 << iota
	aclNamedUser
	aclOwningGroup
	aclNamedGroup
	aclMask
	aclOthers
)

// aclRule has the layout of the kernel's posix_acl_xattr_entry.
type aclRule struct {
	Tag         aclTag
	Permissions uint16
	ID          uint32
}

// acl is a POSIX access control list.
type acl []aclRule

var (
	errACLVersion = errors.New("the ACL has an unknown version")
	errInvalidACL = errors.New("the ACL is not valid")
)

// parseACL accepts the same values as setxattr. An ACL without rules means that there is no ACL.
func parseACL(value string) (acl, error) {
	const versionSize, ruleSize = 4, 8
	switch {
	case value == "":
		return nil, nil
	case len(value) >= versionSize && binary.LittleEndian.Uint32([]byte(value)) != aclVersion:
		return nil, errACLVersion
	case len(value)%ruleSize != versionSize:
		return nil, errInvalidACL
	}
	rules := make(acl, len(value)/ruleSize)
	if _, err := binary.Decode([]byte(value[versionSize:]), binary.LittleEndian, rules); err != nil {
		return nil, err
	}
	const required, named = aclOwner | aclOwningGroup | aclOthers, aclNamedUser | aclNamedGroup
	var seen, last aclTag
	for i, rule := range rules {
		isKnown, isNamed := rule.Tag <= aclOthers && rule.Tag&(rule.Tag-1) == 0, rule.Tag&named != 0
		isInOrder := rule.Tag > last || rule.Tag == last && isNamed
		if !isKnown || !isInOrder || rule.Permissions > 0o7 || isNamed && rule.ID == math.MaxUint32 {
			return nil, errInvalidACL
		}
		if !isNamed {
			rules[i].ID = math.MaxUint32
		}
		seen, last = seen|rule.Tag, rule.Tag
	}
	if len(rules) > 0 && (seen&required != required || seen&named != 0 && seen&aclMask == 0) {
		return nil, errInvalidACL
	}
	return rules, nil
}

func (a acl) encode() string {
	version := binary.LittleEndian.AppendUint32(nil, aclVersion)
	value, _ := binary.Append(version, binary.LittleEndian, a) // rules have a fixed size
	return string(value)
}

func isACL(xattr index.Xattr) bool {
	return xattr.Name == accessACLXattr || xattr.Name == defaultACLXattr
}

// setACL sets an ACL as setxattr does, but leaves the mode alone, because a chmod always follows.
func (n *node) setACL(xattr index.Xattr, host host) error {
	rules, err := parseACL(xattr.Value)
	switch {
	case errors.Is(err, errACLVersion):
		return nil // containerd's Apply ignores attributes that are not supported
	case err != nil:
		return err
	case slices.ContainsFunc(rules, func(r aclRule) bool {
		return r.Tag == aclNamedUser && !host.canOwn(r.ID, 0) || r.Tag == aclNamedGroup && !host.canOwn(0, r.ID)
	}):
		return errors.New("the ACL names an ID outside the user namespace")
	case n.is(unix.S_IFLNK):
	case len(rules) == 0:
		n.removeXattr(xattr.Name)
	case xattr.Name == defaultACLXattr && n.dir == nil:
		return errors.New("only a directory can have a default ACL")
	default:
		n.setXattr(index.Xattr{Name: xattr.Name, Value: rules.encode()})
	}
	return nil
}

// inheritACLs gives a new node the default ACL of its parent directory. The caller must call chmod afterwards.
func (n *node) inheritACLs(parent *node) {
	value, ok := parent.xattr(defaultACLXattr)
	if !ok || n.is(unix.S_IFLNK) {
		return
	}
	n.setXattr(index.Xattr{Name: accessACLXattr, Value: value})
	if n.dir != nil {
		n.setXattr(index.Xattr{Name: defaultACLXattr, Value: value})
	}
}

// chmod sets the mode, and updates the three rules of the access ACL that mirror the mode.
func (a *attributes) chmod(mode uint32) {
	a.mode = a.mode&unix.S_IFMT | mode&^unix.S_IFMT
	value, ok := a.xattr(accessACLXattr)
	if !ok {
		return
	}
	rules, _ := parseACL(value) // setACL or the kernel has already validated the value
	if !slices.ContainsFunc(rules, func(r aclRule) bool { return r.Tag == aclMask }) {
		a.removeXattr(accessACLXattr) // an ACL without a mask only repeats the mode
		return
	}
	for i := range rules {
		switch rule := &rules[i]; rule.Tag {
		case aclOwner:
			rule.Permissions = uint16(mode >> 6 & 0o7)
		case aclMask:
			rule.Permissions = uint16(mode >> 3 & 0o7)
		case aclOthers:
			rule.Permissions = uint16(mode & 0o7)
		}
	}
	a.setXattr(index.Xattr{Name: accessACLXattr, Value: rules.encode()})
}
