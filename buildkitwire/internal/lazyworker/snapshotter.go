package lazyworker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/snapshot"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/snapshotter"
)

// hintPrefix starts the labels by which BuildKit says where a layer is and
// whose credentials reach it. A hint's key may end in an ID.
const hintPrefix = "containerd.io/snapshot/remote/stargz."

// workerSnapshotter sits above containerd's metadata store. It keeps BuildKit's
// hints in memory: stored, they cost a hundred commits for nine layers.
type workerSnapshotter struct {
	snapshot.Snapshotter
	layers *Layers
}

func (s workerSnapshotter) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) error {
	var info snapshots.Info
	for _, opt := range opts {
		if err := opt(&info); err != nil {
			return err
		}
	}
	target := info.Labels[snapshots.LabelSnapshotRef]
	if target == "" {
		return s.Snapshotter.Prepare(ctx, key, parent, opts...)
	}
	blob := s.noteHints(info.Labels)
	described, indexed := s.layers.catalog.Describe(blob)
	err := errors.New("it has no zstd:chunked index, or does not come from a registry")
	if indexed {
		if err = checkIdentity(target, parent, described); err == nil {
			layer := mountserver.Layer{Blob: blob, Index: described.Index}
			if parent == "" {
				// A step nearly always follows, and the layers above take a while to record.
				go s.layers.server.Prefetch(context.WithoutCancel(ctx), mountserver.Chain{layer}, startupFiles) //nolint:errcheck // a guess
			}
			err = s.Snapshotter.Prepare(ctx, key, parent, snapshotter.LazyLabels(target, layer))
		}
	}
	if errdefs.IsAlreadyExists(err) {
		bklog.G(ctx).Debugf("layer %s is lazy", blob)
		return err
	}
	// BuildKit takes any other error as a reason to extract, and drops it.
	notice := fmt.Sprintf("not lazy from layer %s up: %v", blob, err)
	bklog.G(ctx).Info(notice)
	if indexed {
		_ = progress.OneOff(ctx, notice)(nil)
	}
	return err
}

// checkIdentity makes sure that the snapshot's name commits to the index digest.
func checkIdentity(target, parent string, layer blobs.Description) error {
	chain := []digest.Digest{identity.ChainID([]digest.Digest{layer.DiffID, layer.Index.TOCDigest})}
	if parent != "" {
		parentChainID, ok := snapshot.ParseLayerSnapshotID(parent)
		if !ok {
			return errors.New("the layer below it was built here")
		}
		chain = []digest.Digest{parentChainID, chain[0]}
	}
	if target != snapshot.LayerSnapshotID(identity.ChainID(chain)) {
		return errors.New("it was described twice, with different digests")
	}
	return nil
}

// Update is only ever called by BuildKit to set and to clear hints.
func (s workerSnapshotter) Update(_ context.Context, info snapshots.Info, _ ...string) (snapshots.Info, error) {
	s.noteHints(info.Labels)
	return info, nil
}

// noteHints passes the hints on to the catalog, and returns the blob they name.
func (s workerSnapshotter) noteHints(labels map[string]string) (blob digest.Digest) {
	var ref string
	var sessions []string
	for key, value := range labels {
		hint, ok := strings.CutPrefix(key, hintPrefix)
		if !ok || value == "" {
			continue
		}
		// The exact key is BuildKit's own; a manifest's annotations can add others.
		switch kind, _, _ := strings.Cut(hint, "."); kind {
		case "reference":
			ref = cmp.Or(labels[hintPrefix+kind], value)
		case "digest":
			blob = digest.Digest(cmp.Or(labels[hintPrefix+kind], value))
		case "session":
			sessions = append(sessions, value)
		}
	}
	if blob.Validate() != nil {
		return "unknown"
	}
	if name, err := reference.ParseNormalizedNamed(ref); err == nil {
		s.layers.catalog.RenewOrigin(blob, blobs.Repository{Name: name}, sessions)
	}
	return blob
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
		u, err := s.layers.mountLowers(mounts)
		if u == nil || err != nil {
			return func() {}, err
		}
		return s.layers.writable.add(mounts, u), nil
	}}, nil
}
