package lazyworker

import (
	"context"
	"errors"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/snapshot"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/completion"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/snapshotter"
)

// workerSnapshotter sits above containerd's metadata store. It keeps BuildKit's
// hints in memory: stored, they cost a hundred commits for nine layers.
type workerSnapshotter struct {
	snapshot.Snapshotter
	layers *Layers
	store  content.InfoProvider
}

func (s workerSnapshotter) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) error {
	labels, err := snapshotter.LabelsOf(opts)
	if err != nil {
		return err
	}
	target := labels[snapshots.LabelSnapshotRef]
	if target == "" {
		return s.Snapshotter.Prepare(ctx, key, parent, opts...)
	}
	if completion.ExtractionOf(ctx, target) != nil {
		return errors.New("the layer is to be extracted")
	}
	return s.accept(ctx, offer{key, target, parent, labels})
}

// Stat no longer calls a layer remote once its blob is stored. BuildKit would go on to
// ask for the source of any blob that it converts from that one, and fail the export.
func (s workerSnapshotter) Stat(ctx context.Context, name string) (snapshots.Info, error) {
	if completion.ExtractionOf(ctx, name) != nil {
		return snapshots.Info{}, errdefs.ErrNotFound
	}
	info, err := s.Snapshotter.Stat(ctx, name)
	if layer, _ := snapshotter.LayerOf(info); layer.IsLazy() {
		if _, err := s.store.Info(ctx, layer.Blob); err == nil {
			delete(info.Labels, snapshotter.RemoteLabel)
		}
	}
	return info, err
}

func (s workerSnapshotter) Commit(ctx context.Context, name, key string, opts ...snapshots.Opt) error {
	if extraction := completion.ExtractionOf(ctx, name); extraction != nil {
		return extraction.Commit(ctx, key)
	}
	return s.Snapshotter.Commit(ctx, name, key, opts...)
}

// Update is only ever called by BuildKit to set and to clear hints.
func (s workerSnapshotter) Update(_ context.Context, info snapshots.Info, _ ...string) (snapshots.Info, error) {
	s.noteHints(info.Labels)
	return info, nil
}

// noteHints passes the hints on to the catalog, and returns the blob they name, if any.
func (s workerSnapshotter) noteHints(labels map[string]string) digest.Digest {
	named := hints(labels, "digest")
	if len(named) == 0 || digest.Digest(named[0]).Validate() != nil {
		return ""
	}
	blob, catalog := digest.Digest(named[0]), s.layers.catalog
	s.noteOrigin(blob, labels)
	if described, ok := catalog.Describe(blob); ok {
		for _, build := range s.layers.builds.Of(hints(labels, "session")) {
			build.Use(builds.Blob{Descriptor: ocispec.Descriptor{Digest: blob, Size: described.Index.BlobSize}, Provider: catalog})
		}
	}
	return blob
}

func (s workerSnapshotter) noteOrigin(blob digest.Digest, labels map[string]string) {
	if refs := hints(labels, "reference"); len(refs) > 0 {
		if name, err := reference.ParseNormalizedNamed(refs[0]); err == nil {
			s.layers.catalog.RenewOrigin(blob, blobs.Repository{Name: name}, hints(labels, "session"))
		}
	}
}

func hints(labels map[string]string, kind string) []string {
	return snapshotter.Hints(labels, snapshotter.HintPrefix+kind)
}

func (s workerSnapshotter) Mounts(ctx context.Context, key string) (snapshot.Mountable, error) {
	return s.guard(s.Snapshotter.Mounts(ctx, key))
}

func (s workerSnapshotter) View(ctx context.Context, key, parent string, opts ...snapshots.Opt) (snapshot.Mountable, error) {
	return s.guard(s.Snapshotter.View(ctx, key, parent, opts...))
}

func (s workerSnapshotter) guard(mountable snapshot.Mountable, err error) (snapshot.Mountable, error) {
	if err != nil {
		return nil, err
	}
	// BuildKit keeps a Mountable for as long as its ref, which can outlive the FUSE server.
	return hookedMountable{mountable, func(mounts []mount.Mount) (func(), error) {
		u, release, err := s.layers.mountLowers(mounts)
		if u == nil {
			return release, err
		}
		remove := s.layers.writable.add(mounts, u)
		return func() {
			remove()
			release()
		}, nil
	}}, nil
}
