package objects

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/containerd/stargz-snapshotter/estargz"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// maxDocumentSize is checked before a manifest is read, and before one is written.
const maxDocumentSize = 64 << 20

// ReadDocument reads a manifest or a document beside it. size is the size that the server claims.
func ReadDocument(body io.Reader, size int64) (text []byte, err error) {
	if size <= maxDocumentSize {
		text, err = io.ReadAll(io.LimitReader(body, maxDocumentSize+1))
	}
	if max(size, int64(len(text))) > maxDocumentSize {
		return nil, ranges.Refusal(fmt.Errorf("%w: the limit is %d bytes", backend.ErrTooLarge, maxDocumentSize))
	}
	return text, err
}

// Manifest is BuildKit's cache manifest with one extra field, which stock ignores. A manifest's signature covers that
// field too.
type Manifest struct {
	cachetypes.CacheConfig
	Indexes Indexes `json:"lazylayer-v1,omitempty"`
	// Note, unless it is empty, is a line for the progress of an import.
	Note string `json:"-"`
	// Name and Version are those of its snapshot.
	Name, Version string `json:"-"`
}

// Encode returns the manifest of a listing.
func Encode(listing backend.Listing) (_ backend.Documents, err error) {
	manifest := Manifest{CacheConfig: listing.Config, Indexes: IndexesOf(listing)}
	manifest.Layers = slices.Clone(manifest.Layers)
	for i, listed := range manifest.Layers {
		manifest.Layers[i].Annotations, err = annotationsOf(listing.Blobs[listed.Blob].Descriptor)
		if err != nil {
			return backend.Documents{}, err
		}
	}
	text, err := json.Marshal(manifest)
	if len(text) > maxDocumentSize {
		err = fmt.Errorf("%w: its manifest has %d bytes, and the limit is %d", backend.ErrTooLarge, len(text), maxDocumentSize)
	}
	return backend.Documents{Manifest: backend.NewDocument("", text)}, err
}

// ErrNoManifest is the error of [ParseManifest].
var ErrNoManifest = errors.New("it is not a cache's manifest")

// ParseManifest decodes a manifest. If the indexes cannot be decoded, it logs a warning and omits them.
func ParseManifest(text []byte) (m Manifest, err error) {
	var stored struct {
		cachetypes.CacheConfig
		Indexes json.RawMessage `json:"lazylayer-v1"`
	}
	if err := json.Unmarshal(text, &stored); err != nil {
		return m, fmt.Errorf("%w: %w", ErrNoManifest, err)
	}
	m.CacheConfig = stored.CacheConfig
	if stored.Indexes != nil {
		if err := json.Unmarshal(stored.Indexes, &m.Indexes); err != nil {
			logrus.Warnf("a cache's indexes cannot be read, so its layers are streamed: %v", err)
			m.Indexes = nil
		}
	}
	return m, nil
}

// ReadEach reads manifests in parallel, and returns the existing ones in the order of keys. read must return nil for
// a manifest that does not exist.
func ReadEach(ctx context.Context, keys []string, read func(context.Context, string) (*Manifest, error)) ([]Manifest, error) {
	found := make([]*Manifest, len(keys))
	group, ctx := errgroup.WithContext(ctx)
	for i, key := range keys {
		group.Go(func() (err error) {
			found[i], err = read(ctx, key)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	var existing []Manifest
	for _, manifest := range found {
		if manifest != nil {
			existing = append(existing, *manifest)
		}
	}
	return existing, nil
}

// descriptors returns a descriptor for each layer in the manifest.
func (m Manifest) descriptors() (all []ocispec.Descriptor, err error) {
	for _, listed := range m.Layers {
		if err := listed.Blob.Validate(); err != nil { // the digest becomes part of an object key
			return nil, fmt.Errorf("the cache's manifest lists layer %.100q: %w", listed.Blob, err)
		} else if listed.Annotations == nil || listed.Annotations.DiffID == "" {
			return nil, fmt.Errorf("the cache's manifest gives no diff ID for layer %s", listed.Blob)
		}
		all = append(all, m.Indexes.Describe(listed))
	}
	return all, nil
}

// Snapshot has no records if the manifest is damaged. The importer reports that.
func (m Manifest) Snapshot() sharedcache.Snapshot {
	snapshot := sharedcache.Snapshot{Name: m.Name, Version: m.Version}
	if layers, err := m.descriptors(); err == nil {
		listing := manifests.Manifest{Manifests: layers}
		snapshot.Config, snapshot.Blobs = m.CacheConfig, listing.Blobs()
	}
	return snapshot
}

// SnapshotOf turns the outcome of reading a manifest into that of [backend.Name.Read].
func SnapshotOf(m *Manifest, err error) (sharedcache.Snapshot, error) {
	if m == nil || err != nil && !errors.Is(err, ErrNoManifest) {
		return sharedcache.Snapshot{}, err
	}
	return m.Snapshot(), nil
}

// OrMoved replaces the error of a conditional write whose condition did not hold.
func OrMoved(err error) error {
	switch ranges.StatusOf(err) {
	case http.StatusPreconditionFailed, http.StatusConflict, http.StatusNotFound:
		return backend.ErrMoved
	default:
		return err
	}
}

// Indexes holds, for each blob, the information that a registry cache keeps in annotations. It is a stored format.
type Indexes map[digest.Digest]Index

// Index locates a blob's index, and holds the blob's access profile.
type Index struct {
	TOCDigest digest.Digest `json:"tocDigest"`
	TailSize  int64         `json:"tailSize,omitempty"`
	Profile   string        `json:"profile,omitempty"`
	// TarSize is an annotation of an eStargz layer, which an image needs to keep its digest.
	TarSize string `json:"tarSize,omitempty"`
}

// IndexesOf returns the indexes that a listing's blobs announce.
func IndexesOf(listing backend.Listing) Indexes {
	indexes := Indexes{}
	for blob, listed := range listing.Blobs {
		if ref, isIndexed := chunked.RefOf(listed.Descriptor); isIndexed {
			tarSize := listed.Descriptor.Annotations[estargz.StoreUncompressedSizeAnnotation]
			indexes[blob] = Index{ref.TOCDigest, ref.TailSize, chunked.ProfileOf(listed.Descriptor), tarSize}
		}
	}
	return indexes
}

// Describe returns a layer as a registry's cache would list it.
func (indexes Indexes) Describe(layer cachetypes.CacheLayer) ocispec.Descriptor {
	listed, annotations := layer.Annotations, map[string]string{}
	if stored, ok := indexes[layer.Blob]; ok && stored.TOCDigest.Validate() == nil {
		annotations = chunked.Annotations(index.Ref{TOCDigest: stored.TOCDigest, TailSize: stored.TailSize})
		annotations[chunked.ProfileAnnotation] = stored.Profile
		if stored.TarSize != "" {
			annotations[estargz.StoreUncompressedSizeAnnotation] = stored.TarSize
		}
	}
	annotations[labels.LabelUncompressed] = listed.DiffID.String()
	if !listed.CreatedAt.IsZero() {
		annotations[compat.CreatedAtAnnotation] = listed.CreatedAt.Format(time.RFC3339Nano)
	}
	return ocispec.Descriptor{MediaType: listed.MediaType, Digest: layer.Blob, Size: listed.Size, Annotations: annotations}
}

// annotationsOf is the inverse of Describe, for the fields that stock knows.
func annotationsOf(desc ocispec.Descriptor) (*cachetypes.LayerAnnotations, error) {
	listed := &cachetypes.LayerAnnotations{MediaType: desc.MediaType, DiffID: manifests.DiffID(desc), Size: desc.Size}
	err := listed.DiffID.Validate()
	if created, ok := desc.Annotations[compat.CreatedAtAnnotation]; ok && err == nil {
		err = listed.CreatedAt.UnmarshalText([]byte(created))
		listed.CreatedAt = listed.CreatedAt.UTC()
	}
	if err != nil {
		return nil, fmt.Errorf("the annotations of layer %s: %w", desc.Digest, err)
	}
	return listed, nil
}
