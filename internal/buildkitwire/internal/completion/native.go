package completion

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/overlays"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/records"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/snapshotter"
)

// makeNative extracts every mounted layer, parents first.
func (c *Completer) makeNative(ctx context.Context) {
	var mounted []snapshots.Info
	err := c.Snapshots.Walk(ctx, func(_ context.Context, info snapshots.Info) error {
		if _, ok := snapshotter.LayerOf(info); ok {
			mounted = append(mounted, info)
		}
		return nil
	})
	if err != nil || len(mounted) == 0 {
		return
	}
	slices.SortFunc(mounted, func(a, b snapshots.Info) int { return a.Created.Compare(b.Created) })
	allNative := true
	for _, info := range mounted {
		if _, err := c.Snapshots.Stat(ctx, info.Name); errdefs.IsNotFound(err) {
			continue
		}
		layer, _ := snapshotter.LayerOf(info)
		switch err := c.extract(ctx, info.Name, layer); {
		case errors.Is(err, mountserver.ErrDisproved):
			allNative = false
			err = errors.Join(err, c.discard(context.WithoutCancel(ctx), info.Name))
			logrus.Errorf("layer %s is discarded with all that was built on it, and is streamed from now on: %v", layer.Blob, err)
		case ctx.Err() != nil:
			return
		case err != nil:
			allNative = false
			logrus.Warnf("layer %s stays on FUSE: %v", layer.Blob, err)
		default:
			c.Ledger.Serve(layer.Blob, layer.Index.BlobSize, ledger.Native, "it was extracted while the daemon was idle")
		}
	}
	if allNative {
		logrus.Info("every layer is a native directory")
	}
}

// extract has BuildKit do the extraction, by hiding the snapshot from it. So it
// verifies the diff ID, and from then on counts the layer as its own.
func (c *Completer) extract(ctx context.Context, name string, layer mountserver.Layer) error {
	all, err := records.Of(ctx, c.Records, name)
	i := slices.IndexFunc(all, func(r records.Record) bool { return r.Blob == layer.Blob })
	if i < 0 {
		return errors.Join(errors.New("BuildKit no longer has a record of it"), err)
	}
	ref, err := c.ref(ctx, all[i].ID)
	if err != nil {
		return err
	}
	defer ref.Release(context.WithoutCancel(ctx)) //nolint:errcheck // nothing is left to do about it
	if layer.IsLazy() {
		if err := c.keepBlob(ctx, layer); err != nil {
			return err
		}
		if err := c.Server.Check(ctx, layer); err != nil {
			return err
		}
	}
	if err := ref.Extract(context.WithValue(ctx, extractionKey{}, &Extraction{c, name}), nil); err != nil {
		return err
	}
	info, err := c.Snapshots.Stat(ctx, name)
	if _, mounted := snapshotter.LayerOf(info); mounted {
		return errors.New("BuildKit takes it for extracted already")
	}
	return err
}

// ref gets a record even if it is lazy, for which BuildKit wants to be told
// where its blobs are. It reads none but the one that is in its store by then.
func (c *Completer) ref(ctx context.Context, id string) (cache.ImmutableRef, error) {
	handlers := cache.DescHandlers{}
	for {
		ref, err := c.Refs.Get(ctx, id, nil, cache.NoUpdateLastUsed, handlers)
		missing, _ := errors.AsType[cache.NeedsRemoteProviderError](err)
		known := len(handlers)
		for _, blob := range missing {
			handlers[blob] = &cache.DescHandler{Provider: func(session.Group) content.Provider { return contentutil.NewBuffer() }}
		}
		if len(handlers) == known {
			return ref, err
		}
	}
}

type extractionKey struct{}

// Extraction is that of a mounted snapshot. Within it, the worker's snapshotter
// must deny that the snapshot exists, refuse to mount it, and pass on its Commit.
type Extraction struct {
	completer *Completer
	target    string
}

// ExtractionOf returns nil unless ctx belongs to the extraction of the named snapshot.
func ExtractionOf(ctx context.Context, name string) *Extraction {
	if x, ok := ctx.Value(extractionKey{}).(*Extraction); ok && x.target == name {
		return x
	}
	return nil
}

// IsIdleWork reports whether ctx belongs to any such extraction, for which no build waits.
func IsIdleWork(ctx context.Context) bool { return ctx.Value(extractionKey{}) != nil }

// Commit moves the files of the active snapshot key under the mounted one.
func (x *Extraction) Commit(ctx context.Context, key string) error {
	c := x.completer
	usage, err := c.Snapshots.Usage(ctx, key)
	if err != nil {
		return err
	}
	dir, err := c.upperDir(ctx, key)
	if err != nil {
		return err
	}
	if err := c.Backend.Adopt(context.WithoutCancel(ctx), c.Snapshots, x.target, dir, usage); err != nil {
		return err
	}
	return fmt.Errorf("snapshot %s: %w", x.target, errdefs.ErrAlreadyExists) // BuildKit then drops key
}

func (c *Completer) upperDir(ctx context.Context, key string) (string, error) {
	mountable, err := c.Snapshots.Mounts(ctx, key)
	if err != nil {
		return "", err
	}
	mounts, release, err := mountable.Mount()
	if err != nil {
		return "", err
	}
	return overlays.Upper(mounts[0]), release()
}
