package localcopy

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/docker/go-units"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/util/disk"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

var errNoRoom = errors.New("there is no room for it")

// checkDisk fails if growth would use the last tenth of the disk, or the last 5 GiB if that is less. That space is
// reserved for builds.
func (s *Scheduler) checkDisk(growth int64) (disk.DiskStat, error) {
	space, err := disk.GetDiskStat(s.Dir)
	if err == nil && space.Available-growth < min(space.Total/10, 5<<30) {
		err = fmt.Errorf("%w: the disk has %s left", errNoRoom, units.HumanSize(float64(space.Available)))
	}
	return space, err
}

// CheckRoom fails if growth more bytes would fill the disk, or would make garbage collection remove build results.
func (s *Scheduler) CheckRoom(ctx context.Context, growth int64) error {
	space, err := s.checkDisk(growth)
	if err != nil {
		return err
	}
	usage, err := s.Refs.DiskUsage(ctx, client.DiskUsageInfo{})
	if err != nil {
		return err
	}
	total := growth
	for _, record := range usage {
		total += record.Size
	}
	if slices.ContainsFunc(s.GCPolicy, func(rule client.PruneInfo) bool { return exceeds(rule, total, space.Free-growth) }) {
		return fmt.Errorf("%w: %s would exceed the GC policy", errNoRoom, units.HumanSize(float64(total)))
	}
	return nil
}

// exceeds reports whether a rule would collect records just because of their size.
func exceeds(rule client.PruneInfo, total, free int64) bool {
	if len(rule.Filter) > 0 || rule.KeepDuration > 0 || total < rule.ReservedSpace {
		return false
	}
	if rule.MaxUsedSpace == 0 && rule.MinFreeSpace == 0 {
		return rule.ReservedSpace > 0
	}
	return rule.MaxUsedSpace > 0 && total >= rule.MaxUsedSpace || free < rule.MinFreeSpace
}

// checkRoomToExtract checks that there is room to extract a layer. The layer's blob must be stored.
func (s *Scheduler) checkRoomToExtract(ctx context.Context, l layer.Layer) (err error) {
	if s.extractedSizes[l.Blob] == 0 {
		if s.extractedSizes[l.Blob], err = s.extractedSize(ctx, l); err != nil {
			return err
		}
	}
	growth := s.extractedSizes[l.Blob]
	if l.IsStreamed() { // the extracted files replace the layer's tar
		_, err = s.checkDisk(growth)
		return cmp.Or(err, s.CheckRoom(ctx, 0))
	}
	return s.CheckRoom(ctx, growth+l.Size()) // checking the index also stores all the layer's chunks
}

// extractedSize estimates a layer's size on disk, as the size of each entry's content plus one block.
func (s *Scheduler) extractedSize(ctx context.Context, l layer.Layer) (size int64, err error) {
	const blockSize = 4096
	blob, err := s.Blobs.Source(l.Blob).ReadRange(ctx, 0, l.Size())
	if err != nil {
		return 0, err
	}
	defer blob.Close()
	archive := index.Decompress(blob)
	defer archive.Close()
	for entries := tar.NewReader(archive); ctx.Err() == nil; {
		header, _ := entries.Next()
		if header == nil { // a damaged tar is reported later, by the index check
			return size, nil
		}
		size += header.Size + blockSize
	}
	return 0, context.Cause(ctx)
}

// DropChunks drops the chunks of extracted layers if disk space is short. At best those chunks save a later layer
// some requests, which is not worth having a step's result garbage-collected.
func (s *Scheduler) DropChunks(ctx context.Context) {
	if !errors.Is(s.CheckRoom(ctx, 0), errNoRoom) {
		return
	}
	mounted, othersErr := s.OtherBlobs(ctx, s.Refs)
	err := s.Snapshots.Walk(ctx, func(_ context.Context, info snapshots.Info) error {
		if l, ok := snapshot.LayerOf(info); ok {
			mounted = append(mounted, l.Blob)
		}
		return nil
	})
	err = errors.Join(err, othersErr)
	if err == nil {
		err = s.Server.DropAllBut(ctx, mounted)
	}
	if err != nil {
		logrus.Warnf("dropping the chunks of extracted layers: %v", err)
	}
}
