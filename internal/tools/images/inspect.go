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
	// Number starts at 1. Parent is the number of the layer below, or 0.
	Number   int           `json:"number"`
	Parent   int           `json:"parent"`
	Digest   digest.Digest `json:"digest,omitempty"`
	DiffID   digest.Digest `json:"diffID,omitempty"`
	Platform string        `json:"platform,omitempty"`
	Size     int64         `json:"size"`
	// Format is an [index.Format], or "gzip", "zstd" or "tar" if there is no usable index.
	Format  string `json:"format"`
	Entries int    `json:"entries,omitempty"`
	// Lazy is set if the daemon would mount the layer both when rootless and as root.
	Lazy         bool `json:"lazy"`
	LazyRootless bool `json:"lazyRootless"`
	LazyAsRoot   bool `json:"lazyAsRoot"`
	// Reason says why the layer is not lazy.
	Reason string `json:"reason,omitempty"`
	// IsOriginal is set for a blob that a cache keeps only for image outputs.
	IsOriginal bool `json:"original,omitempty"`
	// OfCacheMount is set for a blob that only [Inspection.CacheMounts] need.
	OfCacheMount bool `json:"ofCacheMount,omitempty"`
}

// Inspection is what a source holds.
type Inspection struct {
	Layers      []Inspected      `json:"layers"`
	CacheMounts []InspectedMount `json:"cacheMounts,omitempty"`
	// Steps is empty unless the source is a cache with a step list.
	Steps []InspectedStep `json:"steps,omitempty"`
	// Jobs is empty unless the source is a cache that names them.
	Jobs  []InspectedJob `json:"jobs,omitempty"`
	Sizes Sizes          `json:"sizes"`
}

// Inspect downloads and verifies the index of each layer. It downloads a layer without an index only if the answer for
// a higher layer depends on it. An empty platform means every image of an image index.
func Inspect(ctx context.Context, source, platform string, progress *Progress) (Inspection, error) {
	listed, err := list(ctx, source, platform)
	if err != nil {
		return Inspection{}, err
	}
	layers := listed.layers
	mounts, err := inspectMounts(ctx, layers)
	if err != nil {
		return Inspection{}, err
	}
	x := &inspection{
		layers: layers, progress: progress, found: make([]Inspected, len(layers)),
		opened: make([]*fs.Layer, len(layers)), downloads: map[int]download{},
	}
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(parallelRequests)
	for i := range layers {
		group.Go(func() error { return x.open(groupCtx, i) })
	}
	if err := group.Wait(); err != nil {
		return Inspection{}, err
	}
	rootless, asRoot := &prediction{x, true, map[int]stacked{}}, &prediction{x, false, map[int]stacked{}}
	for i := range layers {
		if reason := x.whyNeverMounted(i); reason != "" {
			x.found[i].Reason = reason
		} else if x.opened[i] != nil {
			x.judge(i, rootless.refusal(ctx, i), asRoot.refusal(ctx, i))
		}
	}
	return Inspection{x.found, mounts, stepsOf(listed), jobsOf(listed), sizesOf(layers)}, context.Cause(ctx)
}

type inspection struct {
	layers    []layer
	progress  *Progress
	found     []Inspected
	opened    []*fs.Layer // nil where there is no usable index
	downloads map[int]download
}

// download is a downloaded layer whose entries are still known, but whose temporary files have been deleted.
type download struct {
	layer *fs.Layer
	err   error
}

func (x *inspection) open(ctx context.Context, i int) (err error) {
	l, found := x.layers[i], &x.found[i]
	*found = Inspected{
		Number: i + 1, Parent: l.Parent + 1, Digest: l.Digest, DiffID: l.DiffID, Platform: l.ImagePlatform, Size: l.Size,
		Format: l.compression, IsOriginal: chunked.IsOriginal(l.Descriptor),
	}
	switch {
	case found.IsOriginal:
		found.Reason = "it is another layer's original blob, kept for image outputs"
	case manifests.IsOfCacheMount(l.Descriptor):
		found.OfCacheMount, found.Reason = true, "it is no step's layer, but part of the cache mounts"
	case l.index.TOCDigest == "":
		found.Reason = "it has no index, so it is downloaded whole; `lazylayerd convert` adds one"
	}
	if found.Reason != "" {
		return nil
	}
	// No chunk is read, so no chunk cache is needed.
	x.opened[i], err = fs.OpenLayer(ctx, l.name, l.source, l.index, nil)
	if errors.Is(err, index.ErrUnsupported) || errors.Is(err, index.ErrCorrupt) {
		found.Reason, err = l.reasonFrom(err), nil
	} else if err == nil {
		opened := x.opened[i].Chunks().Index
		found.Format, found.Entries = string(opened.Format), len(opened.Entries)
	}
	return err
}

func (l layer) reasonFrom(err error) string {
	return strings.TrimPrefix(strings.TrimPrefix(err.Error(), "layer "+l.name+": "), index.ErrUnsupported.Error()+": ")
}

// listed returns a layer that is only good for listing its entries.
func (x *inspection) listed(ctx context.Context, i int) (*fs.Layer, error) {
	if x.opened[i] != nil {
		return x.opened[i], nil
	}
	if _, ok := x.downloads[i]; !ok {
		opened, err := x.layers[i].download(ctx, nil, x.progress)
		x.downloads[i] = download{opened.Layer, errors.Join(err, opened.close())}
	}
	return x.downloads[i].layer, x.downloads[i].err
}

// whyNeverMounted returns why BuildKit itself would extract a layer and all layers above it, or "".
func (x *inspection) whyNeverMounted(top int) string {
	if strings.HasPrefix(x.layers[top].ImagePlatform, "windows/") {
		return "it belongs to a Windows image"
	}
	for i := top; i != -1; i = x.layers[i].Parent {
		switch l := x.layers[i]; {
		case l.Digest == "" || manifests.IsTar(l.Descriptor):
		case i == top:
			return "it is encrypted, or kept outside the registry"
		default:
			return fmt.Sprintf("layer %d, below it, is encrypted, or kept outside the registry", i+1)
		}
	}
	return ""
}

func (x *inspection) judge(i int, rootlessRefusal, rootRefusal error) {
	l, found := x.layers[i], &x.found[i]
	found.LazyRootless, found.LazyAsRoot = rootlessRefusal == nil, rootRefusal == nil
	found.Lazy = found.LazyRootless && found.LazyAsRoot
	switch {
	case found.Lazy:
	case found.LazyAsRoot:
		found.Reason = "rootless, " + l.reasonFrom(rootlessRefusal)
	case found.LazyRootless:
		found.Reason = "as root, " + l.reasonFrom(rootRefusal)
	default:
		found.Reason = l.reasonFrom(rootlessRefusal)
	}
}
