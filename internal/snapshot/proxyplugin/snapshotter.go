// Package proxyplugin serves our snapshotter over a socket, to an unmodified buildkitd or containerd. It receives
// only labels from those clients, so it reads manifests itself.
//
// Some clients name a snapshot after diff IDs alone, and the diff ID of a lazy layer is not verified. In that case,
// user_checks.go keeps one build from poisoning another build's layers.
package proxyplugin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/snapshot"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Options configure a Snapshotter.
type Options struct {
	Root  string
	Hosts docker.RegistryHosts
	Table *layer.Table
	// Patience is how long a failing read is retried. Zero means the default.
	Patience time.Duration
	// CacheSize caps the chunk cache. Zero is the default.
	CacheSize int64
	// NotLazy says why every layer has to be extracted, if that is so.
	NotLazy error
	// TrustDiffIDs allows lazy layers even for clients that never say which index they expect.
	TrustDiffIDs bool
}

// Snapshotter implements snapshots.Snapshotter.
type Snapshotter struct {
	*snapshot.Snapshotter
	options Options
	server  *mountclient.Client
	origins *origins
	started time.Time
	runID   string

	// background is the context for fetching the layers above an offer, which continues after the call has returned.
	background context.Context
	end        context.CancelFunc

	advice      sync.Once
	anticipated syncmap.Map[digest.Digest, struct{}] // the blobs that are being opened or downloaded
	verified    syncmap.Map[string, func() error]    // by snapshot name
	watches     syncmap.Map[string, *watch]          // by active snapshot key
	marking     sync.Mutex
}

// New starts the FUSE server. The binary must offer [protocol.Command].
func New(options Options) (s *Snapshotter, err error) {
	root := filepath.Join(options.Root, "snapshotter-v1")
	s = &Snapshotter{options: options, origins: newOrigins(options, root), started: time.Now(), runID: rand.Text()}
	s.background, s.end = context.WithCancel(context.Background())
	if s.server, err = mountclient.Start(root, options.CacheSize, options.Table); err != nil {
		return nil, err
	}
	s.server.ServeBlobs(s.origins.Source, s.origins.Download)
	if s.Snapshotter, err = snapshot.New(root, s.server); err != nil {
		return nil, errors.Join(err, s.server.Close())
	}
	err = s.Walk(s.background, func(_ context.Context, info snapshots.Info) error {
		s.origins.recall(info)
		return nil
	})
	if err != nil && !errdefs.IsNotFound(err) {
		return nil, errors.Join(err, s.Close())
	}
	if err := s.followMounts(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Close unmounts every layer.
func (s *Snapshotter) Close() error {
	s.end()
	s.updateMountedMarkers()
	return errors.Join(s.server.Close(), s.Snapshotter.Close())
}

// Prepare follows containerd's protocol for remote snapshots.
func (s *Snapshotter) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	labels, err := snapshot.LabelsOf(opts)
	if err != nil {
		return nil, err
	}
	if o := newOffer(key, parent, labels); o.target != "" {
		cause := s.accept(ctx, o)
		if cause == nil {
			return nil, fmt.Errorf("remote snapshot %q: %w", o.target, errdefs.ErrAlreadyExists)
		}
		logrus.Warnf("layer %s is left to be extracted: %v", o.describe(), cause)
		if o.blob != "" {
			s.options.Table.Declined(o.blob, 0, cause.Error())
		}
		// After a declined offer, containerd extracts into the snapshot that this call creates. BuildKit would leak
		// that snapshot, so it gets an error instead.
		if o.fromBuildKit || errors.Is(cause, errPoisoned) {
			return nil, errors.New(cause.Error()) // not wrapped, because the client might act on the error's kind
		}
	}
	mounts, err := s.Snapshotter.Prepare(ctx, key, parent, snapshots.WithLabels(withoutOwn(labels)))
	if err == nil {
		s.watch(ctx, key, mounts)
	}
	return mounts, err
}

// Stat marks lazy snapshots as remote, so that BuildKit sends its labels, which say where else a blob can be found.
// New snapshots are not marked, because those updates would take a fifth of a short build's time.
func (s *Snapshotter) Stat(ctx context.Context, key string) (snapshots.Info, error) {
	info, err := s.Snapshotter.Stat(ctx, key)
	if l, _ := snapshot.LayerOf(info); l.IsLazy() && (info.Created.Before(s.started) || time.Since(info.Created) > time.Minute) {
		info.Labels[compat.RemoteLabel] = "lazylayer"
	}
	return info, err
}

// View implements snapshots.Snapshotter.
func (s *Snapshotter) View(ctx context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	return s.Snapshotter.View(ctx, key, parent, append(opts, dropOwnLabels)...)
}

// Mounts implements snapshots.Snapshotter.
func (s *Snapshotter) Mounts(ctx context.Context, key string) ([]mount.Mount, error) {
	if err := s.checkNoReadFailed(ctx, key); err != nil {
		return nil, err
	}
	mounts, err := s.Snapshotter.Mounts(ctx, key)
	if err == nil {
		s.watch(ctx, key, mounts)
	}
	return mounts, err
}

// Commit implements snapshots.Snapshotter.
func (s *Snapshotter) Commit(ctx context.Context, name, key string, opts ...snapshots.Opt) error {
	if err := s.checkNoReadFailed(ctx, key); err != nil {
		return err
	}
	err := s.Snapshotter.Commit(ctx, name, key, append(opts, dropOwnLabels)...)
	if err == nil {
		s.unwatch(key)
	}
	return err
}

// Remove implements snapshots.Snapshotter.
func (s *Snapshotter) Remove(ctx context.Context, key string) error {
	err := s.Snapshotter.Remove(ctx, key)
	if err == nil {
		s.unwatch(key)
		s.verified.Delete(key)
	}
	return err
}

// Update keeps BuildKit's hints out of the database, and keeps our own labels from being removed. Without our labels,
// a mounted layer would look like an empty one.
func (s *Snapshotter) Update(ctx context.Context, info snapshots.Info, fieldpaths ...string) (snapshots.Info, error) {
	stored, err := s.Stat(ctx, info.Name)
	if err != nil {
		return stored, err
	}
	if _, mounted := snapshot.LayerOf(stored); !mounted {
		info.Labels = withoutOwn(info.Labels)
		return s.Snapshotter.Update(ctx, info, fieldpaths...)
	}
	if err := s.checkUser(ctx, stored, info.Labels, fieldpaths); err != nil {
		return stored, err
	}
	if len(fieldpaths) == 0 || slices.Contains(fieldpaths, "labels") {
		fieldpaths = slices.DeleteFunc(fieldpaths, func(path string) bool { return path == "labels" })
		for _, labels := range []map[string]string{stored.Labels, info.Labels} {
			for key := range labels {
				fieldpaths = append(fieldpaths, "labels."+key)
			}
		}
	}
	isHintOrOurs := func(path string) bool { return strings.HasPrefix(path, "labels.containerd.io/snapshot") }
	fieldpaths = slices.DeleteFunc(fieldpaths, isHintOrOurs)
	if len(fieldpaths) == 0 {
		return stored, nil
	}
	return s.Snapshotter.Update(ctx, info, fieldpaths...)
}

// withoutOwn drops the labels that only we may set. Such labels could also come from a manifest, because its
// annotations become labels.
func withoutOwn(labels map[string]string) map[string]string {
	labels = maps.Clone(labels)
	maps.DeleteFunc(labels, func(key, _ string) bool { return strings.HasPrefix(key, snapshot.OwnLabelPrefix) })
	return labels
}

func dropOwnLabels(info *snapshots.Info) error {
	info.Labels = withoutOwn(info.Labels)
	return nil
}
