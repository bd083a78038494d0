package localcopy

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/errdefs"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/leaseutil"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// makeNative extracts every mounted layer, parents first.
func (s *Scheduler) makeNative(ctx context.Context) {
	var mounted []snapshots.Info
	err := s.Snapshots.Walk(ctx, func(_ context.Context, info snapshots.Info) error {
		if _, ok := snapshot.LayerOf(info); ok {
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
		if _, err := s.Snapshots.Stat(ctx, info.Name); errdefs.IsNotFound(err) {
			continue
		}
		l, _ := snapshot.LayerOf(info)
		switch err := s.extract(ctx, info, l); {
		case err == nil:
			s.Table.ReplacedByDirectory(l)
		case layer.FaultOf(err) == layer.Disproved:
			allNative = false
			err = errors.Join(err, s.discard(context.WithoutCancel(ctx), info.Name))
			logrus.Errorf("layer %s is discarded with all that was built on it, and is streamed from now on: %v", l.Blob, err)
		case ctx.Err() != nil:
			return
		default:
			allNative = false
			logrus.Warnf("layer %s stays on FUSE: %v", l.Blob, err)
		}
	}
	if allNative {
		logrus.Info("every layer is a native directory")
	}
}

// extract stores a layer's blob, checks its index, and puts a directory in the place of its mount.
func (s *Scheduler) extract(ctx context.Context, mounted snapshots.Info, l layer.Layer) error {
	records, err := compat.RecordsOf(ctx, s.Records, mounted.Name)
	i := slices.IndexFunc(records, func(r compat.Record) bool { return r.Blob == l.Blob })
	if i < 0 {
		return errors.Join(errors.New("BuildKit no longer has a record of it"), err)
	}
	ref, err := compat.GetWithoutSources(ctx, s.Refs, records[i].ID)
	if err != nil {
		return err
	}
	defer ref.Release(context.WithoutCancel(ctx)) //nolint:errcheck // nothing is left to do about it

	if l.IsLazy() {
		if err := s.storeBlob(ctx, l); err != nil {
			return err
		}
		if err := s.Server.CheckIndex(ctx, l); err != nil {
			return err
		}
	}
	remotes, err := ref.GetRemotes(ctx, false, cacheconfig.RefConfig{Compression: compression.New(compression.Default)}, false, nil)
	if err != nil {
		return err
	}
	chain := remotes[0].Descriptors
	if err := s.replaceMount(ctx, mounted, chain[len(chain)-1]); err != nil {
		return err
	}
	return compat.MarkExtracted(ref)
}

// replaceMount extracts the blob into a snapshot of its own, and then moves the files. Until
// that last step, builds see only the mounted snapshot, so this can be interrupted at any time.
func (s *Scheduler) replaceMount(ctx context.Context, mounted snapshots.Info, desc ocispec.Descriptor) error {
	ctx, dropLease, err := leaseutil.WithLease(ctx, s.Leases, leaseutil.MakeTemporary)
	if err != nil {
		return err
	}
	uncancelled := context.WithoutCancel(ctx)
	defer func() {
		if err := errors.Join(dropLease(uncancelled), s.CollectGarbage(uncancelled)); err != nil {
			logrus.Warnf("removing what is left of the extraction of layer %s: %v", desc.Digest, err)
		}
	}()

	key := "lazylayer-extract-" + rand.Text()
	if err := s.Snapshots.Prepare(ctx, key, mounted.Parent); err != nil {
		return err
	}
	dir, err := s.apply(ctx, key, desc)
	if err != nil {
		return err
	}
	usage, err := s.Snapshots.Usage(ctx, key)
	if err != nil {
		return err
	}
	return s.Backend.Adopt(uncancelled, s.Snapshots, mounted.Name, dir, usage)
}

// apply extracts a blob as BuildKit does, and returns where the files are.
func (s *Scheduler) apply(ctx context.Context, key string, desc ocispec.Descriptor) (dir string, err error) {
	mountable, err := s.Snapshots.Mounts(ctx, key)
	if err != nil {
		return "", err
	}
	mounts, release, err := mountable.Mount()
	if err != nil {
		return "", err
	}
	applied, err := s.Applier.Apply(ctx, desc, mounts)
	if want := manifests.DiffID(desc); err == nil && applied.Digest != want {
		err = fmt.Errorf("its diff ID is %s, and not %s", applied.Digest, want)
	}
	return snapshot.UpperDir(mounts[0]), errors.Join(err, release())
}
