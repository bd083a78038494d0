package local

// Only the client reads and writes index.json. The daemon can list the directory's blobs, so it marks each manifest with
// its tag, and takes the newest for the current one.

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// tagAnnotation is part of the stored format.
const tagAnnotation = "io.github.lazylayer.tag-v1"

func tagOf(attrs map[string]string) string { return cmp.Or(attrs["tag"], "latest") }

// tag implements backend.Name and backend.Unguarded.
type tag struct {
	directory
	// last is the manifest that the build has imported from the tag, or written to it.
	last digest.Digest
}

// importedManifest returns the digest that the client has found in index.json, if the build imports what it exports.
func importedManifest(ctx context.Context, export map[string]string) digest.Digest {
	for _, cache := range builds.Exporting(ctx).Request.GetCache().GetImports() {
		if attrs := cache.GetAttrs(); cache.GetType() == "local" && attrs["src"] == export["dest"] && tagOf(attrs) == tagOf(export) {
			return digest.Digest(attrs["digest"])
		}
	}
	return ""
}

func (t *tag) String() string { return "local " + t.tag }

// list returns the blobs, the newest first.
func (t *tag) list(ctx context.Context) (all []content.Info, err error) {
	err = t.call(ctx, func(ctx context.Context, moved func()) error {
		all = nil
		return t.blobs.Walk(ctx, func(blob content.Info) error {
			moved()
			all = append(all, blob)
			return nil
		})
	})
	slices.SortFunc(all, func(a, b content.Info) int { return b.UpdatedAt.Compare(a.UpdatedAt) })
	return all, err
}

// Announce only notes the blobs that are there. Any export shows itself by its config, which it writes before its check.
func (t *tag) Announce(ctx context.Context) {
	all, _ := t.list(ctx) // an empty directory cannot be listed
	for _, blob := range all {
		t.known.Store(blob.Digest, struct{}{})
	}
}

func (t *tag) isOthers(blob content.Info) bool {
	_, isKnown := t.known.Load(blob.Digest)
	return !isKnown
}

func (t *tag) HasCompany(ctx context.Context) bool {
	all, _ := t.list(ctx)
	return slices.ContainsFunc(all, t.isOthers)
}

// read returns nil for a blob that has gone.
func (t *tag) read(ctx context.Context, blob ocispec.Descriptor) (text []byte, err error) {
	err = t.call(ctx, func(ctx context.Context, _ func()) (err error) {
		text, err = content.ReadBlob(ctx, t.blobs, blob)
		return err
	})
	if errdefs.IsNotFound(err) {
		return nil, nil
	}
	return text, err
}

// current returns the zero value if the tag has no manifest.
func (t *tag) current(ctx context.Context) (backend.Document, error) {
	const maxSearched = 256
	all, _ := t.list(ctx)
	// The times of old blobs are not to be trusted over index.json, because the directory may be a copy.
	trustsTimes := t.last == "" || slices.ContainsFunc(all, t.isOthers)
	for i, blob := range all {
		if blob.Size > compat.MaxCacheDocumentSize || blob.Digest != t.last && (!trustsTimes || i >= maxSearched) {
			continue
		}
		text, err := t.read(ctx, ocispec.Descriptor{Digest: blob.Digest, Size: blob.Size})
		if err != nil {
			return backend.Document{}, err
		}
		var manifest manifests.Manifest
		if json.Unmarshal(text, &manifest) == nil && (blob.Digest == t.last || manifest.Annotations[tagAnnotation] == t.tag) {
			return backend.NewDocument(manifest.MediaType, text), nil
		}
	}
	return backend.Document{}, nil
}

func (t *tag) Read(ctx context.Context) (sharedcache.Snapshot, error) {
	manifest, err := t.current(ctx)
	if err != nil {
		return sharedcache.Snapshot{}, err
	}
	return backend.ReadLayout(manifest, func(config ocispec.Descriptor) ([]byte, error) { return t.read(ctx, config) })
}

func (t *tag) Version(ctx context.Context) (string, error) {
	manifest, err := t.current(ctx)
	return manifest.Digest.String(), err
}

func (t *tag) Commit(ctx context.Context, _ backend.Listing, manifest backend.Document, over *string) (string, error) {
	if over != nil {
		if current, err := t.Version(ctx); err != nil {
			return "", err
		} else if current != *over {
			return "", backend.ErrMoved
		}
	}
	t.last = manifest.Digest
	return manifest.Digest.String(), t.write(ctx, manifest.Descriptor, backend.SectionOf(manifest.Text))
}
