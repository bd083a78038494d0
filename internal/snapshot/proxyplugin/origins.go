package proxyplugin

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/stores"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// originLabel stores a blob's image reference, so that a restarted snapshotter can find the blob. containerd sends
// the reference only once.
const (
	originLabel  = snapshot.OwnLabelPrefix + "origin"
	originFormat = "v1 "
)

const maxRemembered = 1 << 16

// origins remembers which layers each image reference lists. The embedded reader knows where blobs are.
type origins struct {
	blobs.Standalone
	hosts docker.RegistryHosts
	// listed is keyed by reference too, because a layer's description is trusted only for the reference that gave it.
	listed *lru.Cache[listing, stores.Layer]
}

type listing struct {
	reference string
	blob      digest.Digest
}

func newOrigins(options Options, dir string) *origins {
	reader := blobs.NewStandalone(options.Hosts, ranges.Options{Patience: options.Patience}, options.Table, dir)
	listed, _ := lru.New[listing, stores.Layer](maxRemembered) // the size is positive
	return &origins{reader, options.Hosts, listed}
}

func (o *origins) add(desc ocispec.Descriptor, location string) {
	if name, err := reference.ParseDockerRef(location); err == nil {
		o.Add(desc, name)
	}
}

func (o *origins) recall(info snapshots.Info) {
	l, mounted := snapshot.LayerOf(info)
	if location, ok := strings.CutPrefix(info.Labels[originLabel], originFormat); ok && mounted {
		o.add(ocispec.Descriptor{Digest: l.Blob, Size: l.Size()}, location)
	}
}

// known returns a remembered layer description, without any request. It also tells the reader that the blob is at
// location.
func (o *origins) known(location string, blob digest.Digest) (stores.Layer, bool) {
	l, ok := o.listed.Get(listing{location, blob})
	if ok {
		o.add(l.Descriptor, location)
	}
	return l, ok
}

// lookUp returns a layer's descriptor. The result has no diff ID if the tag has moved since the client read it. A
// cache's tag moves with every build.
func (o *origins) lookUp(ctx context.Context, c claim) (stores.Layer, error) {
	if l, ok := o.known(c.reference, c.blob); ok {
		return l, nil
	}
	name, err := reference.ParseDockerRef(c.reference)
	if err != nil {
		return stores.Layer{}, fmt.Errorf("its reference %.200q: %w", c.reference, err)
	}
	repository := stores.NewRepository(o.hosts, name)
	// Try this machine's platform first. It is the most likely one and costs two requests, whereas reading all
	// platforms costs two requests each.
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
	desc := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: c.blob, Size: size}
	desc.Annotations = chunked.Annotations(index.Ref{TOCDigest: c.tocDigest})
	o.Add(desc, name)
	return stores.Layer{Descriptor: desc}, nil
}
