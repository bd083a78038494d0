package daemon

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/moby/buildkit/util/archutil"
	"github.com/moby/buildkit/worker/base"
	"github.com/moby/buildkit/worker/runc"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/lazyworker"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/summary"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/unpack"
)

// newWorker makes the OCI worker: with lazy layers if it can, else as stock does.
func (b *builder) newWorker(ctx context.Context, started *closers) (w *base.Worker, err error) {
	// Detecting platforms runs a program for each, which is most of the start-up.
	offered := sync.OnceValues(func() ([]ocispec.Platform, error) { return workerPlatforms(b.cfg.Workers.OCI.Platforms) })
	go offered() //nolint:errcheck // asked again below

	root, construct := b.cfg.Root, base.NewWorker
	var snapshotter runc.SnapshotterFactory
	if snapshotter, b.notLazy = stockSnapshotter(b.cfg, b.settings.lazy); b.notLazy != nil {
		b.ledger.TurnedOff(b.notLazy)
		logrus.Warnf("lazy layers are off, so layers are extracted with the %s snapshotter: %v", snapshotter.Name, b.notLazy)
	} else {
		if b.lazy, err = lazyworker.Start(root, b.settings.cacheSize, b.catalog, b.ledger, &b.builds); err != nil {
			return nil, err
		}
		started.add(b.lazy.Close)
		if err := b.lazy.ClearLeftovers(ctx, b.cfg.Workers.OCI.Binary); err != nil {
			logrus.Warnf("clearing what a killed daemon left: %v", err)
		}
		root, snapshotter, construct = b.lazy.WorkerRoot(), b.lazy.SnapshotterFactory(), b.lazy.NewWorker
		logrus.Info("lazy layers are on")
		if stock := filepath.Join(b.cfg.Root, "runc-"+overlayfsSnapshotter.Name); exists(stock) {
			logrus.Infof("the local cache in %s is left alone: a lazy worker has its own, in %s", stock, root)
		}
	}
	options, err := b.workerOptions(root, snapshotter)
	if err != nil {
		return nil, fmt.Errorf("starting the OCI worker: %w", err)
	}
	if err := blobs.DropUnfinished(ctx, options.ContentStore); err != nil {
		logrus.Warnf("clearing what a killed daemon left: %v", err)
	}
	if errors.As(b.notLazy, new(noFUSE)) {
		stop, err := unpack.InParallel(&options, b.cfg.Root)
		if err != nil {
			return nil, err
		}
		started.add(stop)
		logrus.Info("the layers of a chain are unpacked in parallel")
	}
	summary.Meter(&options, b.ledger)
	if options.Platforms, err = offered(); err != nil {
		return nil, err
	}
	if w, err = construct(context.WithoutCancel(ctx), options); err != nil {
		return nil, fmt.Errorf("starting the OCI worker: %w", err)
	}
	logrus.Infof("found worker %q, labels=%v", w.ID(), w.Labels())
	if len(b.cfg.Workers.OCI.Platforms) > 0 {
		archutil.WarnIfUnsupported(options.Platforms)
	}
	return w, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
