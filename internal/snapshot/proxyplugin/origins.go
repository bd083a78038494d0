package proxyplugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/stores"
	"github.com/lazylayer/lazylayer/internal/origin"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// originLabel lets a restarted snapshotter find a blob: containerd never says it again.
const (
	originLabel  = snapshot.OwnLabelPrefix + "origin"
	originFormat = "v1 "
)

const (
	maxRemembered     = 1 << 16
	maxOriginsPerBlob = 3
)

// origins knows what references list, and where blobs are. It implements protocol.Blobs.
type origins struct {
	hosts  docker.RegistryHosts
	table  *layer.Table
	ranges *fetch.Client
	whole  *wholeBlobs
	sizes  *lru.Cache[digest.Digest, int64]

	// A description is believed only for the reference that gave it.
	listed *lru.Cache[listing, stores.Layer]

	mu           sync.Mutex
	repositories *lru.Cache[digest.Digest, []reference.Named] // the latest first
}

type listing struct {
	reference string
	blob      digest.Digest
}

func newOrigins(hosts docker.RegistryHosts, table *layer.Table, dir string) *origins {
	o := &origins{hosts: hosts, table: table, ranges: fetch.NewClient(fetch.DefaultConcurrency), whole: newWholeBlobs(dir)}
	o.listed, _ = lru.New[listing, stores.Layer](maxRemembered) // the size is positive
	o.repositories, _ = lru.New[digest.Digest, []reference.Named](maxRemembered)
	o.sizes, _ = lru.New[digest.Digest, int64](maxRemembered)
	return o
}

func (o *origins) add(blob digest.Digest, location string) {
	name, err := reference.ParseDockerRef(location)
	if err != nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	others, _ := o.repositories.Get(blob)
	others = slices.DeleteFunc(slices.Clone(others), func(other reference.Named) bool { return other.Name() == name.Name() })
	o.repositories.Add(blob, append([]reference.Named{name}, others[:min(len(others), maxOriginsPerBlob-1)]...))
}

func (o *origins) recall(info snapshots.Info) {
	l, mounted := snapshot.LayerOf(info)
	if location, ok := strings.CutPrefix(info.Labels[originLabel], originFormat); ok && mounted {
		o.add(l.Blob, location)
		o.sizes.Add(l.Blob, l.Size())
	}
}

// known makes no request. It also notes that the blob is there.
func (o *origins) known(location string, blob digest.Digest) (stores.Layer, bool) {
	l, ok := o.listed.Get(listing{location, blob})
	if ok {
		o.add(blob, location)
		o.sizes.Add(blob, l.Size)
	}
	return l, ok
}

// lookUp returns a layer's descriptor. It has no diff ID if the tag has moved on
// since the client read it, as a cache's does with every build.
func (o *origins) lookUp(ctx context.Context, c claim) (stores.Layer, error) {
	if l, ok := o.known(c.reference, c.blob); ok {
		return l, nil
	}
	name, err := reference.ParseDockerRef(c.reference)
	if err != nil {
		return stores.Layer{}, fmt.Errorf("its reference %.200q: %w", c.reference, err)
	}
	repository := stores.NewRepository(o.hosts, name)
	// This machine's image is the likely one, and costs two requests; all of them, two each.
	for _, platform := range []*ocispec.Platform{new(platforms.DefaultSpec()), nil} {
		var layers []stores.Layer
		layers, err = stores.Layers(ctx, repository, platform)
		for _, l := range layers {
			o.listed.Add(listing{c.reference, l.Digest}, l)
		}
		if l, ok := o.known(c.reference, c.blob); ok {
			return l, nil
		}
		if err != nil && !errors.Is(err, stores.ErrNoSuchPlatform) {
			return stores.Layer{}, err
		}
	}
	size, err := repository.BlobSize(ctx, c.blob)
	if err != nil {
		return stores.Layer{}, err
	}
	o.add(c.blob, c.reference)
	o.sizes.Add(c.blob, size)
	desc := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: c.blob, Size: size, Annotations: chunked.Annotations(index.Ref{TOCDigest: c.tocDigest})}
	return stores.Layer{Descriptor: desc}, nil
}

// Source reads from the first of a blob's repositories that answers.
func (o *origins) Source(blob digest.Digest) fetch.Source {
	return origin.MarkSourceErrors(blob, source{o, blob})
}

// Download stores nothing: the client has the content store.
func (o *origins) Download(ctx context.Context, blob digest.Digest, size int64, dest io.Writer) error {
	body, err := stores.ReadWhole(ctx, o.Source(blob), ocispec.Descriptor{Digest: blob, Size: size})
	if err != nil {
		return err
	}
	defer body.Close()
	_, err = io.CopyBuffer(struct{ io.Writer }{dest}, body, make([]byte, 256<<10))
	return err
}

type source struct {
	origins *origins
	blob    digest.Digest
}

func (s source) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	o := s.origins
	if file, ok := o.whole.files.Get(s.blob); ok {
		return fetch.File(file).ReadRange(ctx, offset, length)
	}
	open := o.ranges.Registry
	size, isKnown := o.sizes.Get(s.blob)
	if isKnown {
		open = o.ranges.StrictRegistry
	}
	names, _ := o.repositories.Get(s.blob)
	var firstErr error
	for _, name := range names {
		body, err := origin.ReadBegun(ctx, origin.Metered(o.table, s.blob, open(o.hosts, name, s.blob)), offset, length)
		if err == nil {
			return body, nil
		}
		if origin.WantsWhole(err) {
			var file *os.File
			if file, err = o.downloadWhole(ctx, s.blob, size, err); err == nil {
				return fetch.File(file).ReadRange(ctx, offset, length)
			}
		}
		firstErr = cmp.Or(firstErr, err)
	}
	return nil, cmp.Or(firstErr, errors.New("no client has said where this blob is"))
}
