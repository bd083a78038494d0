package registry

// A registry has no conditional write, so an export checks the tag just before it writes. If two exports do that at once,
// one is lost and must write again. Waiting to find that out would slow every build, so a second tag shows whether there
// is anyone to wait for. A daemon puts its marker there when a build starts, and before a check if it has been replaced.
// If the marker is still there after the write, any other export will make its check later, and see the write.

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// markerSuffix follows the cache's tag in the tag of the marker.
const markerSuffix = ".lazylayer"

// marker is an empty index, so it needs no blob and keeps none alive.
var marker = sync.OnceValue(func() backend.Document {
	text, _ := json.Marshal(ocispec.Index{ // encoding this type cannot fail
		Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageIndex, Manifests: []ocispec.Descriptor{},
		Annotations: map[string]string{"io.github.lazylayer.writer-v1": rand.Text()},
	})
	return backend.NewDocument(ocispec.MediaTypeImageIndex, text)
})

// tag implements backend.Name and backend.Unguarded.
type tag struct {
	repository
	// turn is held for each check and write, because a daemon's exports have the same marker.
	turn          *semaphore.Weighted
	hasCompany    bool
	refusesMarker bool
}

func (t *tag) String() string { return nameOf(t.name) }

func nameOf(ref reference.Named) string { return "registry " + ref.String() }

// text is empty for a name that has only a digest.
func (t *tag) text() string {
	if tagged, ok := t.name.(reference.Tagged); ok {
		return tagged.Tag()
	}
	return ""
}

func acceptingManifests(request *http.Request) {
	request.Header.Set("Accept", strings.Join([]string{
		ocispec.MediaTypeImageManifest, ocispec.MediaTypeImageIndex,
		images.MediaTypeDockerSchema2Manifest, images.MediaTypeDockerSchema2ManifestList, "*/*",
	}, ", "))
}

// ask returns the zero value if there is no such document.
func (t *tag) ask(ctx context.Context, method, kind, name string) (answered answer, err error) {
	err = t.retry.Do(ctx, func(ctx context.Context, _ func()) (err error) {
		answered, err = t.send(ctx, method, t.urlOf(kind, name), acceptingManifests)
		return err
	})
	if ranges.StatusOf(err) == http.StatusNotFound {
		return answer{}, nil
	}
	return answered, err
}

func (t *tag) digestAt(ctx context.Context, name string) (digest.Digest, error) {
	answered, err := t.ask(ctx, http.MethodHead, "manifests", name)
	if answered.status != 0 && answered.digest == "" { // the header is optional
		answered, err = t.ask(ctx, http.MethodGet, "manifests", name)
		return digest.FromBytes(answered.body), err
	}
	return answered.digest, err
}

// Read asks the host that takes the pushes, because a mirror may be behind.
func (t *tag) Read(ctx context.Context) (sharedcache.Snapshot, error) {
	answered, err := t.ask(ctx, http.MethodGet, "manifests", t.text())
	if answered.status == 0 {
		return sharedcache.Snapshot{}, err
	}
	manifest := backend.NewDocument("", answered.body)
	snapshot, err := backend.ReadLayout(manifest, func(config ocispec.Descriptor) ([]byte, error) {
		answered, err := t.ask(ctx, http.MethodGet, "blobs", config.Digest.String())
		return answered.body, err
	})
	snapshot.Version = cmp.Or(answered.digest, manifest.Digest).String()
	return snapshot, err
}

func (t *tag) put(ctx context.Context, name string, manifest backend.Document, moved func()) error {
	body := withBody(manifest.MediaType, backend.SectionOf(manifest.Text), moved)
	_, err := t.send(ctx, http.MethodPut, t.urlOf("manifests", name), body)
	return err
}

// Announce makes one attempt. Without its marker, an export assumes that it has company.
func (t *tag) Announce(ctx context.Context) {
	err := ranges.Retry{}.Do(ctx, func(ctx context.Context, moved func()) error {
		return t.put(ctx, t.text()+markerSuffix, marker(), moved)
	})
	if status := ranges.StatusOf(err); status != 0 && status < http.StatusInternalServerError {
		t.hasCompany, t.refusesMarker = true, true
	}
}

func (t *tag) isMarked(ctx context.Context) bool {
	once := tag{repository: t.repository}
	once.retry = ranges.Retry{}
	found, _ := once.digestAt(ctx, t.text()+markerSuffix)
	return found == marker().Digest
}

func (t *tag) HasCompany(ctx context.Context) bool { return t.hasCompany || !t.isMarked(ctx) }

func (t *tag) Version(ctx context.Context) (string, error) {
	current, err := t.digestAt(ctx, t.text())
	return current.String(), err
}

// check returns the digest that the tag has, at a time when the marker is ours if it can be.
func (t *tag) check(ctx context.Context) (current digest.Digest, err error) {
	if t.refusesMarker {
		return t.digestAt(ctx, t.text())
	}
	var isMarked bool
	var marking sync.WaitGroup
	marking.Go(func() { isMarked = t.isMarked(ctx) })
	current, err = t.digestAt(ctx, t.text())
	marking.Wait()
	if isMarked || err != nil {
		return current, err
	}
	t.hasCompany = true
	t.Announce(ctx)
	return t.digestAt(ctx, t.text())
}

func (t *tag) Commit(ctx context.Context, _ backend.Listing, manifest backend.Document, over *string) (string, error) {
	if err := t.turn.Acquire(ctx, 1); err != nil {
		return "", err
	}
	defer t.turn.Release(1)
	name := cmp.Or(t.text(), manifest.Digest.String())
	return manifest.Digest.String(), t.retry.Do(ctx, func(ctx context.Context, moved func()) (err error) {
		var current digest.Digest
		if over == nil {
			answered, _ := t.send(ctx, http.MethodHead, t.urlOf("manifests", name), acceptingManifests)
			current = answered.digest
		} else if current, err = t.check(ctx); err != nil {
			return ranges.Refusal(fmt.Errorf("checking the tag: %w", err)) // it has had its retries
		}
		switch {
		case current == manifest.Digest: // a registry with immutable tags can refuse even the manifest that it has
			return nil
		case over != nil && current.String() != *over:
			return ranges.Refusal(backend.ErrMoved)
		}
		return t.put(ctx, name, manifest, moved)
	})
}
