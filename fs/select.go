package fs

import (
	"cmp"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fetch"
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
func (t *Tree) Select(name string, followLastLink bool) (files []Selected, err error) {
	const maxLinks = 255
	positions := t.layerPositions()
	add := func(name string, n *node) {
		hasPlainType := n.is(unix.S_IFREG) || n.is(unix.S_IFDIR) || n.is(unix.S_IFLNK)
		files = append(files, Selected{
			File: n.describe(name), AccessTime: time.Unix(0, n.accessTime), Layer: positions[n.content.layer], content: n.content,
			IsPlain: n.id != 0 && n != t.root && len(n.xattrs) == 0 && hasPlainType, IsLinked: n.dir == nil && n.links > 1,
		})
	}
	at, trail := "/", []*node{t.root}
	for rest := strings.Split(path.Clean("/"+name), "/"); len(rest) > 0; {
		part, dir := rest[0], trail[len(trail)-1]
		rest = rest[1:]
		switch {
		case dir.dir == nil || len(files) > maxLinks:
			return files, t.diskError()
		case part == "..":
			at, trail = path.Dir(at), trail[:max(len(trail)-1, 1)]
		case part == "" || part == ".":
		case lookup(dir, part) == nil:
			return files, t.diskError()
		case lookup(dir, part).is(unix.S_IFLNK) && (len(rest) > 0 || followLastLink):
			link := lookup(dir, part)
			add(path.Join(at, part), link)
			rest = append(strings.Split(link.target, "/"), rest...)
			if path.IsAbs(link.target) {
				at, trail = "/", trail[:1]
			}
		default:
			at, trail = path.Join(at, part), append(trail, lookup(dir, part))
		}
	}
	var visit func(name string, n *node)
	visit = func(name string, n *node) {
		if add(name, n); n.dir != nil {
			for _, child := range mergedNames(n) {
				visit(strings.TrimSuffix(name, "/")+"/"+child, lookup(n, child))
			}
		}
	}
	visit(at, trail[len(trail)-1])
	return files, t.diskError()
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
