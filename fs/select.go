package fs

import (
	"cmp"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
)

// Selected is a file in a tree stacked on its parents. Its Name is an absolute path.
type Selected struct {
	File
	// IsPlain is set for a regular file, directory or symlink that a mount of the tree would serve and that
	// File describes completely, which means that it has no extended attributes.
	IsPlain bool
	// IsLinked is set for a file that has other names in its layer.
	IsLinked   bool
	AccessTime time.Time
	// Layer is the position in the stack of the layer that holds a regular file's content. The lowest layer has 0.
	Layer int

	content content
}

// Select returns the symlinks followed while resolving name. If name exists, they are followed by the file
// itself and everything below it. Paths are resolved as in a container. Select reads no content.
func (t *Tree) Select(name string, followLastLink bool) ([]Selected, error) {
	s := t.newSelection()
	if at, n := s.resolve(name, followLastLink); n != nil {
		s.addAll(at, n)
	}
	return s.files, t.diskError()
}

// Matches is what a pattern finds in a tree.
type Matches struct {
	// Names has the paths that match, with the symlinks before the first wildcard resolved.
	Names []string
	// Passed has the root, those symlinks, and the directories in which Match has looked.
	Passed []Selected
	// Skipped has the paths of their other subdirectories, which can hold no match.
	Skipped []string
}

// Match compares each element of a pattern as [path.Match] does. It follows no symlink after the first wildcard.
func (t *Tree) Match(pattern string) (found Matches, err error) {
	s, elements := t.newSelection(), strings.Split(path.Clean("/"+pattern), "/")
	literal := slices.IndexFunc(elements, func(element string) bool { return strings.ContainsAny(element, "*?[") })
	if _, err := path.Match(pattern, ""); err != nil || literal < 0 {
		return found, fmt.Errorf("%.200q is not a pattern", pattern)
	}
	var visit func(at string, n *node, rest []string)
	visit = func(at string, n *node, rest []string) {
		if len(rest) == 0 {
			found.Names = append(found.Names, at)
			return
		} else if n.dir == nil {
			return
		}
		s.add(at, n)
		for _, name := range mergedNames(n) {
			if matches, _ := path.Match(rest[0], name); matches {
				visit(path.Join(at, name), lookup(n, name), rest[1:])
			} else if lookup(n, name).dir != nil {
				found.Skipped = append(found.Skipped, path.Join(at, name))
			}
		}
	}
	s.add("/", t.root)
	if at, n := s.resolve(strings.Join(elements[:literal], "/"), true); n != nil {
		visit(at, n, elements[literal:])
	}
	found.Passed = s.files
	return found, t.diskError()
}

// selection collects files of a tree.
type selection struct {
	tree      *Tree
	positions map[*Layer]int
	files     []Selected
}

func (t *Tree) newSelection() *selection { return &selection{tree: t, positions: t.layerPositions()} }

func (s *selection) add(name string, n *node) {
	t, hasPlainType := s.tree, n.is(unix.S_IFREG) || n.is(unix.S_IFDIR) || n.is(unix.S_IFLNK)
	hasXattrs := slices.ContainsFunc(n.xattrs, func(xattr index.Xattr) bool { return !t.hides(xattr) })
	s.files = append(s.files, Selected{
		File: n.describe(name), AccessTime: time.Unix(0, n.accessTime), Layer: s.positions[n.content.layer], content: n.content,
		IsPlain: n.id != 0 && n != t.root && !hasXattrs && hasPlainType, IsLinked: n.dir == nil && n.links > 1,
	})
}

// hides reports whether an attribute is one that overlayfs writes to a step's layer, and that a mount does not show.
func (t *Tree) hides(xattr index.Xattr) bool {
	if t.disk == nil || t.parent == nil { // a single layer is mounted without overlayfs
		return false
	}
	name, isOverlays := strings.CutPrefix(xattr.Name, strings.TrimSuffix(t.disk.host.opaqueXattr(), "opaque"))
	return isOverlays && (name == "opaque" || name == "origin" || name == "impure")
}

func (s *selection) addAll(name string, n *node) {
	if s.add(name, n); n.dir != nil {
		for _, child := range mergedNames(n) {
			s.addAll(strings.TrimSuffix(name, "/")+"/"+child, lookup(n, child))
		}
	}
}

// resolve adds the symlinks that it follows. It returns nil if name does not exist.
func (s *selection) resolve(name string, followLastLink bool) (at string, _ *node) {
	const maxLinks = 255
	at, trail := "/", []*node{s.tree.root}
	for rest := strings.Split(path.Clean("/"+name), "/"); len(rest) > 0; {
		part, dir := rest[0], trail[len(trail)-1]
		rest = rest[1:]
		switch {
		case part == "" || part == ".": // BuildKit allows these after a regular file too
		case dir.dir == nil || len(s.files) > maxLinks:
			return "", nil
		case part == "..":
			at, trail = path.Dir(at), trail[:max(len(trail)-1, 1)]
		case lookup(dir, part) == nil:
			return "", nil
		case lookup(dir, part).is(unix.S_IFLNK) && (len(rest) > 0 || followLastLink):
			link := lookup(dir, part)
			s.add(path.Join(at, part), link)
			rest = append(strings.Split(link.target, "/"), rest...)
			if path.IsAbs(link.target) {
				at, trail = "/", trail[:1]
			}
		default:
			at, trail = path.Join(at, part), append(trail, lookup(dir, part))
		}
	}
	return at, trail[len(trail)-1]
}

func (t *Tree) layerPositions() map[*Layer]int {
	var stack []*Tree
	for ; t != nil; t = t.parent {
		stack = append(stack, t)
	}
	positions := map[*Layer]int{}
	for i, tree := range stack {
		if tree.disk != nil {
			positions[tree.disk.layer] = len(stack) - 1 - i
		} else if tree.layer != nil {
			positions[tree.layer] = len(stack) - 1 - i
		}
	}
	return positions
}

// FetchAll starts fetching the contents of the plain files, in few requests. It sorts files into the order in
// which the contents will arrive.
func FetchAll(files []Selected) {
	var plans []fetch.Plan
	places := map[*Layer]int{} // from 1
	for _, file := range files {
		source, entry := file.content.layer, file.content.entry
		if !file.IsPlain || file.Size == 0 || source.Chunks() == nil {
			continue
		}
		if places[source] == 0 {
			chunks := source.Chunks()
			plans = append(plans, fetch.Plan{Reader: chunks.Reader, Waves: make([]byte, len(chunks.Index.Chunks))})
			places[source] = len(plans)
		}
		for i := entry.FirstChunk; i < entry.EndChunk; i++ {
			plans[places[source]-1].Waves[i] = 1
		}
	}
	fetch.Replay(plans)
	slices.SortStableFunc(files, func(a, b Selected) int {
		if order := cmp.Compare(places[a.content.layer], places[b.content.layer]); order != 0 || places[a.content.layer] == 0 {
			return order
		}
		return cmp.Compare(a.content.entry.FirstChunk, b.content.entry.FirstChunk)
	})
}

// PathOnDisk is empty unless the file is a regular file in an extracted layer.
func (s Selected) PathOnDisk() string {
	if s.content.layer != nil {
		if disk, ok := s.content.layer.files.(*diskTree); ok {
			return disk.dir + "/" + s.content.entry.Name
		}
	}
	return ""
}

// CopyTo writes a plain file's content to dest. Like a warmer's reads, its reads are not recorded as a step's.
func (s Selected) CopyTo(dest io.Writer, buffer []byte) error {
	for offset := int64(0); offset < s.Size; {
		n, err := s.content.readAt(buffer, offset, true)
		if err == nil {
			_, err = dest.Write(buffer[:n])
		}
		if err != nil {
			return err
		}
		offset += int64(n)
	}
	return nil
}
