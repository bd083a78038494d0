package fs

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// The maximum number of symlinks that containerd and Linux, respectively, follow in one path.
	maxResolvedLinks, maxKernelLinks = 255, 40
	// maxLinkLookups limits the total work of resolving a layer's paths through symlinks.
	maxLinkLookups = 1 << 25
)

var (
	errSymlinkLoop    = errors.New("it lies under too many symlinks")
	errDependsOnHost  = errors.New("containerd would follow one of the symlinks above it out of the layer")
	errTooManyLookups = fmt.Errorf("the lookups in paths through symlinks exceed the limit of %d", maxLinkLookups)
)

// resolver simulates RootPath from containerd/continuity, which resolves paths differently from the kernel.
// RootPath replaces each symlink in a path once, joins the parts as text, and repeats until no symlink is left.
type resolver struct {
	root  *node
	child func(dir *node, name string) *node
	// lookups is a counter that all of a layer's resolvers share.
	lookups *int
	links   int
}

// resolve returns the components of a path with all symlinks resolved. The last components need not exist.
func (r *resolver) resolve(name string) ([]string, error) {
	if names := components(name); r.isPlain(names) {
		return names, nil
	}
	for {
		linksBefore := r.links
		replaced, err := r.replaceLinks(name)
		if err != nil {
			return nil, err
		}
		if r.links == linksBefore {
			clean := path.Join("/", replaced)
			if clean == replaced {
				return components(clean), nil
			}
			replaced = clean
		}
		name = replaced
	}
}

// isPlain reports whether a path is already resolved, which nearly all paths are.
func (r *resolver) isPlain(names []string) bool {
	n := r.root
	for _, name := range names {
		if name == "." || name == ".." || checkName(name) != nil || n != nil && n.dir == nil {
			return false
		}
		if n != nil {
			n = r.child(n, name)
		}
	}
	return n == nil || !n.is(unix.S_IFLNK)
}

// replaceLinks makes one pass over a path, from left to right, and replaces each symlink with its target.
func (r *resolver) replaceLinks(name string) (replaced string, err error) {
	if path.IsAbs(name) {
		replaced = "/"
	}
	for i, part := range components(name) {
		if r.links > maxResolvedLinks {
			return "", errSymlinkLoop
		}
		here := path.Join("/", replaced, part)
		n, err := r.lstat(here)
		switch {
		case err != nil:
			return "", err
		case n == nil || !n.is(unix.S_IFLNK):
			replaced = here
			continue
		case path.IsAbs(n.target) || i == 0 && !path.IsAbs(name):
			replaced = n.target
		default:
			replaced = path.Join(replaced, n.target)
		}
		r.links++
	}
	return replaced, nil
}

// lstat looks up a clean path as the kernel would, which does not confine symlinks to the layer's root. It
// returns nil if the path is missing.
func (r *resolver) lstat(name string) (*node, error) {
	if len(name) >= unix.PathMax {
		return nil, errors.New("its path is too long")
	}
	ancestors, pending := []*node{r.root}, components(name)
	for links := 0; len(pending) > 0; {
		part := pending[0]
		pending = pending[1:]
		*r.lookups++
		if *r.lookups > maxLinkLookups {
			return nil, errTooManyLookups
		}
		if err := checkName(part); err != nil {
			return nil, err
		}
		switch n := r.child(ancestors[len(ancestors)-1], part); {
		case part == ".":
		case part == ".." && len(ancestors) == 1:
			return nil, errDependsOnHost
		case part == "..":
			ancestors = ancestors[:len(ancestors)-1]
		case n == nil || len(pending) == 0:
			return n, nil
		case n.dir != nil:
			ancestors = append(ancestors, n)
		case !n.is(unix.S_IFLNK):
			return nil, fmt.Errorf("%q is not a directory", part)
		case path.IsAbs(n.target):
			return nil, errDependsOnHost
		case links == maxKernelLinks:
			return nil, errSymlinkLoop
		default:
			links++
			pending = append(components(n.target), pending...)
			*r.lookups += len(pending)
		}
	}
	return r.root, nil
}

// at returns the node that resolved names lead to, or nil.
func (r *resolver) at(names []string) *node {
	n := r.root
	for _, name := range names {
		if n == nil || n.dir == nil {
			return nil
		}
		n = r.child(n, name)
	}
	return n
}

// resolveInContainer follows symlinks as the kernel does under a chroot. The last components need not exist.
func resolveInContainer(root *node, name string, child func(dir *node, name string) *node) (names []string, ok bool) {
	ancestors, pending := []*node{root}, components(name)
	for links := 0; len(pending) > 0; {
		current, part := ancestors[len(names)], pending[0]
		if current.dir == nil {
			return nil, false
		}
		switch n := child(current, part); {
		case part == ".":
		case part == "..":
			names = names[:max(0, len(names)-1)]
		case n == nil:
			return append(names, pending...), !slices.Contains(pending, "..") && !slices.Contains(pending, ".")
		case !n.is(unix.S_IFLNK):
			ancestors, names = append(ancestors[:len(names)+1], n), append(names, part)
		case links == maxKernelLinks:
			return nil, false
		default:
			links++
			pending = slices.Concat(pending[:1], components(n.target), pending[1:])
			if path.IsAbs(n.target) {
				names = nil
			}
		}
		pending = pending[1:]
	}
	return names, true
}

func components(name string) []string {
	return strings.FieldsFunc(name, func(r rune) bool { return r == '/' })
}
