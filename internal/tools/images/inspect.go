package images

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// Inspected says whether a layer can be mounted lazily.
type Inspected struct {
	// Number starts at 1. Parent is that of the layer below, or 0.
	Number   int           `json:"number"`
	Parent   int           `json:"parent"`
	Digest   digest.Digest `json:"digest,omitempty"`
	DiffID   digest.Digest `json:"diffID,omitempty"`
	Platform string        `json:"platform,omitempty"`
	Size     int64         `json:"size"`
	// Format is an [index.Format], or "gzip", "zstd" or "tar" if there is no usable index.
	Format  string `json:"format"`
	Entries int    `json:"entries,omitempty"`
	Lazy    bool   `json:"lazy"`
	// Reason says why not.
	Reason string `json:"reason,omitempty"`
}

// Inspect fetches and verifies the index of each layer, and nothing else of it.
// An empty platform means every image of an index.
func Inspect(ctx context.Context, source, platform string) ([]Inspected, error) {
	layers, err := listLayers(ctx, source, platform)
	if err != nil {
		return nil, err
	}
	x := inspection{
		layers: layers, found: make([]Inspected, len(layers)),
		opened: make([]*fs.Layer, len(layers)), stacked: make([]*stacked, len(layers)),
	}
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(parallelRequests)
	for i := range layers {
		group.Go(func() error { return x.open(groupCtx, i) })
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	for i := range layers {
		x.stack(i)
	}
	return x.found, nil
}

type inspection struct {
	layers  []layer
	found   []Inspected
	opened  []*fs.Layer // nil where there is no usable index
	stacked []*stacked
}

type stacked struct {
	tree *fs.Tree // nil if a layer would have to be downloaded to know it
	// extracted is the number of the lowest layer that has to be, or 0.
	extracted int
}

func (x *inspection) open(ctx context.Context, i int) (err error) {
	l, found := x.layers[i], &x.found[i]
	*found = Inspected{Number: i + 1, Parent: l.Parent + 1, Digest: l.Digest, DiffID: l.DiffID, Platform: l.ImagePlatform, Size: l.Size, Format: l.compression}
	if chunked.IsOriginal(l.Descriptor) {
		found.Reason = "it is another layer's original blob, kept for image outputs"
		return nil
	}
	if l.index.TOCDigest == "" {
		found.Reason = "it has no index, so it is downloaded whole; `lazylayerd convert` adds one"
		return nil
	}
	// No chunk is read, so there need be no cache.
	x.opened[i], err = fs.OpenLayer(ctx, l.name, l.source, l.index, nil)
	if errors.Is(err, index.ErrUnsupported) || errors.Is(err, index.ErrCorrupt) {
		found.Reason, err = l.reasonFrom(err), nil
	} else if err == nil {
		opened := x.opened[i].Chunks().Index
		found.Lazy, found.Format, found.Entries = true, string(opened.Format), len(opened.Entries)
	}
	return err
}

func (l layer) reasonFrom(err error) string {
	return strings.TrimPrefix(strings.TrimPrefix(err.Error(), "layer "+l.name+": "), index.ErrUnsupported.Error()+": ")
}

// stack builds the layer's tree, as the daemon would: that too can be refused.
func (x *inspection) stack(i int) *stacked {
	if x.stacked[i] != nil {
		return x.stacked[i]
	}
	l, found, below := x.layers[i], &x.found[i], &stacked{}
	if l.Parent != -1 {
		below = x.stack(l.Parent)
	}
	s := &stacked{extracted: below.extracted}
	x.stacked[i] = s
	var refusal error
	switch {
	case s.extracted != 0:
		refusal = fmt.Errorf("layer %d, below it, has to be extracted", s.extracted)
	case l.Digest != "" && !manifests.IsTar(l.Descriptor):
		refusal, s.extracted = errors.New("it is encrypted, or kept outside the registry"), i+1
	case strings.HasPrefix(l.ImagePlatform, "windows/"):
		refusal, s.extracted = errors.New("it belongs to a Windows image"), i+1
	case x.opened[i] != nil && (l.Parent == -1 || below.tree != nil):
		if s.tree, refusal = fs.Stack(below.tree, x.opened[i]); refusal != nil {
			s.extracted = i + 1
		}
	}
	if refusal != nil {
		found.Lazy, found.Reason = false, l.reasonFrom(refusal)
	}
	return s
}
