// Package acl reads and changes POSIX access control lists, in the form that their extended attributes have.
package acl

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"
)

// The extended attributes that hold ACLs.
const (
	AccessXattr  = "system.posix_acl_access"
	DefaultXattr = "system.posix_acl_default"
	version      = 2
)

// Tag says who a rule applies to. A valid ACL lists its rules in ascending order of tag.
type Tag uint16

// The tags of rules.
const (
	Owner Tag = 1 << iota
	NamedUser
	OwningGroup
	NamedGroup
	Mask
	Others
)

// Rule has the layout of the kernel's posix_acl_xattr_entry.
type Rule struct {
	Tag         Tag
	Permissions uint16
	ID          uint32
}

// List is a POSIX access control list.
type List []Rule

var (
	// ErrVersion is the error for an ACL that the kernel does not support.
	ErrVersion = errors.New("the ACL has an unknown version")
	errInvalid = errors.New("the ACL is not valid")
)

// Parse accepts the same values as setxattr. An ACL without rules means that there is no ACL.
func Parse(value string) (List, error) {
	const versionSize, ruleSize = 4, 8
	switch {
	case value == "":
		return nil, nil
	case len(value) >= versionSize && binary.LittleEndian.Uint32([]byte(value)) != version:
		return nil, ErrVersion
	case len(value)%ruleSize != versionSize:
		return nil, errInvalid
	}
	rules := make(List, len(value)/ruleSize)
	if _, err := binary.Decode([]byte(value[versionSize:]), binary.LittleEndian, rules); err != nil {
		return nil, err
	}
	const required, named = Owner | OwningGroup | Others, NamedUser | NamedGroup
	var seen, last Tag
	for i, rule := range rules {
		isKnown, isNamed := rule.Tag <= Others && rule.Tag&(rule.Tag-1) == 0, rule.Tag&named != 0
		isInOrder := rule.Tag > last || rule.Tag == last && isNamed
		if !isKnown || !isInOrder || rule.Permissions > 0o7 || isNamed && rule.ID == math.MaxUint32 {
			return nil, errInvalid
		}
		if !isNamed {
			rules[i].ID = math.MaxUint32
		}
		seen, last = seen|rule.Tag, rule.Tag
	}
	if len(rules) > 0 && (seen&required != required || seen&named != 0 && seen&Mask == 0) {
		return nil, errInvalid
	}
	return rules, nil
}

// Encode returns the value of the extended attribute.
func (a List) Encode() string {
	header := binary.LittleEndian.AppendUint32(nil, version)
	value, _ := binary.Append(header, binary.LittleEndian, a) // rules have a fixed size
	return string(value)
}

// OnlyRepeatsMode reports whether a file's mode says all that the list does. The kernel stores no such access ACL.
func (a List) OnlyRepeatsMode() bool {
	return !slices.ContainsFunc(a, func(r Rule) bool { return r.Tag == Mask })
}

// modeShifts has, for the three rules that mirror a file's mode, the position of their bits in it.
func (a List) modeShifts() map[Tag]int {
	if a.OnlyRepeatsMode() {
		return map[Tag]int{Owner: 6, OwningGroup: 3, Others: 0}
	}
	return map[Tag]int{Owner: 6, Mask: 3, Others: 0}
}

// Mode returns the permission bits of a file that has the list.
func (a List) Mode() (mode uint32) {
	shifts := a.modeShifts()
	for _, rule := range a {
		if shift, isMirrored := shifts[rule.Tag]; isMirrored {
			mode |= uint32(rule.Permissions) << shift
		}
	}
	return mode
}

// SetMode changes the list as chmod does.
func (a List) SetMode(mode uint32) {
	shifts := a.modeShifts()
	for i, rule := range a {
		if shift, isMirrored := shifts[rule.Tag]; isMirrored {
			a[i].Permissions = uint16(mode >> shift & 0o7)
		}
	}
}
