package localcopy

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/util/leaseutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// ExtractAll extracts every mounted layer, parents first. A directory can replace a mount only while nothing uses the
// mount, so ctx must end before a build or a prune begins.
func (s *Scheduler) ExtractAll(ctx context.Context) {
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

	allNative, cramped := true, 0
	known := s.extractedSizes
	s.extractedSizes = map[digest.Digest]int64{}
	for _, info := range mounted {
		if _, err := s.Snapshots.Stat(ctx, info.Name); errdefs.IsNotFound(err) {
			continue
		}
		l, _ := snapshot.LayerOf(info)
		s.extractedSizes[l.Blob] = known[l.Blob]
		switch err := s.extract(ctx, info, l); {
		case err == nil:
			s.Table.ReplacedByDirectory(l)
		case layer.FaultOf(err) == layer.Disproved:
			allNative = false
			err = errors.Join(err, s.discard(context.WithoutCancel(ctx), info.Name))
			logrus.Errorf("layer %s is discarded with all that was built on it, and is streamed from now on: %v", l.Blob, err)
		case ctx.Err() != nil:
			return
		case errors.Is(err, errNoRoom):
			allNative, cramped = false, cramped+1
			logrus.Debugf("layer %s stays on FUSE: %v", l.Blob, err)
		default:
			allNative = false
			logrus.Warnf("layer %s stays on FUSE: %v", l.Blob, err)
		}
	}
	if allNative {
		logrus.Info("every layer is a native directory")
	} else if cramped > 0 {
		logrus.Infof("layers that stay on FUSE, since the disk or the GC policy has no room for them: %d", cramped)
	}
}

// extract stores a layer's blob, checks its index, and replaces its mount with an extracted directory.
func (s *Scheduler) extract(ctx context.Context, mounted snapshots.Info, l layer.Layer) error {
	records, err := compat.RecordsOf(ctx, s.Records, mounted.Name)
	i := slices.IndexFunc(records, func(r compat.Record) bool { return r.Layer.Digest == l.Blob })
	if i < 0 {
		return errors.Join(errors.New("BuildKit no longer has a record of it"), err)
	}
	ref, err := compat.GetWithoutSources(ctx, s.Refs, records[i].ID)
	if err != nil {
		return err
	}
	defer compat.Release(ctx, ref)

	if !s.Blobs.IsStored(ctx, l.Blob) {
		if err := s.CheckRoom(ctx, l.Size()); err != nil {
			return err
		}
		if err := s.storeBlob(ctx, l, io.Discard); err != nil {
			return err
		}
	}
	if err := s.checkRoomToExtract(ctx, l); err != nil {
		return err
	}
	if l.IsLazy() {
		if err := s.Server.CheckIndex(ctx, l); err != nil {
			return err
		}
	}
	err = s.extractThen(ctx, mounted.Parent, records[i].Layer, func(ctx context.Context, key, dir string) error {
		usage, err := s.Snapshots.Usage(ctx, key)
		if err != nil {
			return err
		}
		// Sync first. The journal could only drop a torn layer together with all that was built on it.
		if err := errors.Join(s.Sync(), context.Cause(ctx)); err != nil {
			return err
		}
		return s.Backend.Adopt(context.WithoutCancel(ctx), s.Snapshots, mounted.Name, dir, usage)
	})
	if err != nil {
		return err
	}
	return compat.MarkExtracted(ref)
}

// ExtractAs creates the named snapshot by extracting a record's blob, as BuildKit would.
func (s *Scheduler) ExtractAs(ctx context.Context, name, parent string, record compat.Record) error {
	if err := s.Downloader.Download(ctx, record.Layer.Digest, record.Layer.Size, io.Discard); err != nil {
		return err
	}
	commit := func(ctx context.Context, key, _ string) error { return s.Snapshots.Commit(ctx, name, key) }
	err := s.extractThen(ctx, parent, record.Layer, commit)
	if err != nil && !errdefs.IsAlreadyExists(err) { // another build may have created it first
		return err
	}
	return record.Change(ctx, s.Refs, compat.MarkExtracted)
}

// extractThen extracts a stored blob into a temporary snapshot, and passes that snapshot to finish. No build sees the
// snapshot before then, so the extraction can be interrupted at any time.
func (s *Scheduler) extractThen(ctx context.Context, parent string, desc ocispec.Descriptor,
	finish func(ctx context.Context, key, dir string) error,
) error {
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
	if err := s.Snapshots.Prepare(ctx, key, parent); err != nil {
		return err
	}
	dir, err := s.apply(ctx, key, desc)
	if err != nil {
		return err
	}
	return finish(ctx, key, dir)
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
