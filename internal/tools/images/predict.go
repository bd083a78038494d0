package images

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"path"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
)

// prediction stacks layers as a daemon would, because a daemon can refuse a layer even if its index is valid.
type prediction struct {
	*inspection
	rootless bool
	stacked  map[int]stacked // by position
}

type stacked struct {
	// tree is the base for the layers above. It is nil if the layer cannot even be extracted.
	tree    *fs.Tree
	refusal error
}

// refusal returns why the daemon would not mount a layer that has an index.
func (p *prediction) refusal(ctx context.Context, i int) error {
	if p.layers[i].Parent != -1 && standsAlone(p.opened[i].Chunks().Index.Entries) {
		nothing, err := fs.Merge(nil)
		if err == nil {
			_, err = fs.Predict(nothing, p.opened[i], p.rootless)
		}
		return err
	}
	return p.stack(ctx, i).refusal
}

func (p *prediction) stack(ctx context.Context, i int) (s stacked) {
	if known, ok := p.stacked[i]; ok {
		return known
	}
	defer func() { p.stacked[i] = s }()
	var below stacked
	if parent := p.layers[i].Parent; parent != -1 {
		below = p.stack(ctx, parent)
		if below.tree == nil {
			if errors.As(below.refusal, &failureBelow{}) {
				return below
			}
			return stacked{refusal: failureBelow{parent + 1, p.layers[parent].reasonFrom(below.refusal)}}
		}
	}
	listed, err := p.listed(ctx, i)
	if err != nil {
		return stacked{refusal: err}
	}
	s.tree, s.refusal = fs.Predict(below.tree, listed, p.rootless)
	return s
}

// failureBelow is a layer that a build would fail on.
type failureBelow struct {
	number int
	reason string
}

func (f failureBelow) Error() string {
	return fmt.Sprintf("layer %d, below it, cannot be read: %s", f.number, f.reason)
}

// standsAlone reports whether the daemon's decision on a layer is independent of the layers below. That holds if the
// layer lists each directory before its contents, and contains the target of each hard link, as BuildKit's layers do.
func standsAlone(entries []index.Entry) bool {
	types := map[string]byte{"/": tar.TypeDir}
	for i := range entries {
		entry := &entries[i]
		name := path.Clean("/" + entry.Name)
		if types[path.Dir(name)] != tar.TypeDir {
			return false
		}
		if entry.Type == tar.TypeLink && types[path.Clean("/"+entry.LinkName)] != tar.TypeReg {
			return false
		}
		if name != "/" {
			types[name] = entry.Type
		}
	}
	return true
}
