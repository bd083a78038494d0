package exporter

// An export reads its name, adds its own build, and writes the result if the name is unchanged. Otherwise it starts again.
// Where the check and the write are two steps, it then watches the name for as long as another export may be between them.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/moby/buildkit/util/progress"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

const (
	// A name must stay unchanged for quietFactor times as long as the export's own write took, within these bounds.
	quietFactor        = 4
	minQuiet, maxQuiet = 500 * time.Millisecond, 10 * time.Second
	// maxWatch ends the watch on a name that is never quiet, and maxRace the attempts at one that is always ahead.
	maxWatch, maxRace = 30 * time.Second, 5 * time.Minute
	// maxFalseAlarms is how often a store may report a change that a read does not show.
	maxFalseAlarms = 3
)

// destination is a name, and what the export knows of it.
type destination struct {
	backend.Name
	held sharedcache.Snapshot
	// over is the version that the next write needs, or nil.
	over        *string
	falseAlarms int
	// manifest is the latest one that has the export, and took is how long the export's last write took.
	manifest ocispec.Descriptor
	took     time.Duration
}

func (d *destination) set(held sharedcache.Snapshot) { d.held, d.over = held, new(held.Version) }

func (d *destination) read(ctx context.Context) error {
	held, err := d.Read(ctx)
	if err != nil {
		return fmt.Errorf("reading what the cache holds: %w", err)
	}
	d.set(held)
	return nil
}

func (d *destination) commit(ctx context.Context, listing backend.Listing, manifest backend.Document) error {
	done := progress.OneOff(ctx, "writing cache manifest "+manifest.Digest.String())
	start := time.Now()
	version, err := d.Commit(ctx, listing, manifest, d.over)
	d.took = time.Since(start)
	if errors.Is(err, backend.ErrMoved) {
		_ = done(nil)
		return err
	} else if err != nil {
		return done(fmt.Errorf("writing cache manifest %s: %w", manifest.Digest, err))
	}
	if d.manifest = manifest.Descriptor; d.over != nil {
		d.over = &version
	}
	return done(nil)
}

// open starts from what the build has imported, since the write checks the version anyway.
func (e *export) open(ctx context.Context, name backend.Name) (*destination, error) {
	d := &destination{Name: name}
	if !e.merges() {
		return d, nil
	}
	e.announced.Wait()
	if held, ok := builds.Exporting(ctx).ImportedSnapshot(name.String()); ok {
		d.set(held)
		return d, nil
	}
	err := d.read(ctx)
	if isRefusal(err) && !e.hasFailed { // as with credentials that may only write
		backend.Warn(ctx, "the export replaces what the cache holds", err)
		return d, nil
	}
	return d, err
}

// writeTo returns the manifest that has the export.
func (e *export) writeTo(ctx context.Context, name backend.Name, own cachemounts.Export) (ocispec.Descriptor, error) {
	d, err := e.open(ctx, name)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	start := time.Now()
	for round := 0; time.Since(start) < maxRace; round++ {
		written, err := e.writeOnce(ctx, d, own)
		if errors.Is(err, backend.ErrMoved) {
			err = d.catchUp(ctx, round)
		} else if err == nil && (written.isUnchanged || !d.isOverwritten(ctx, e.id)) {
			written.report(ctx)
			return d.manifest, nil
		}
		if err != nil {
			return ocispec.Descriptor{}, err
		}
	}
	return ocispec.Descriptor{}, fmt.Errorf("%w, again and again for %s", backend.ErrMoved, maxRace)
}

// catchUp reads the name after a write has found it changed. It pauses for longer with each round, so that exports take turns.
func (d *destination) catchUp(ctx context.Context, round int) error {
	expected := *d.over
	if err := backend.Pause(ctx, min(time.Duration(round)*d.took, time.Second)); err != nil {
		return err
	} else if err := d.read(ctx); err != nil {
		return err
	}
	if d.held.Version == expected {
		d.falseAlarms++
	}
	if d.falseAlarms == maxFalseAlarms {
		d.over = nil
	}
	return nil
}

func (e *export) writeOnce(ctx context.Context, d *destination, own cachemounts.Export) (merging, error) {
	m, err := e.planOver(ctx, d.held, own)
	if err != nil {
		return m, err
	}
	whole := m.plan
	m.plan, err = writeWhatFits(whole, func(p plan) error {
		for {
			err := e.uploader.write(ctx, p, d)
			if lost, ok := errors.AsType[lostBlobs](err); !ok || !e.repackMounts(ctx, whole, m.mounts, lost) {
				return err
			}
		}
	})
	return m, err
}

// isOverwritten reports whether another export has replaced the one with an ID. If so, d has what the name holds now. An
// error only ends the watch, because the write itself has succeeded.
func (d *destination) isOverwritten(ctx context.Context, id steplist.Hash) bool {
	unguarded, ok := d.Name.(backend.Unguarded)
	if !ok || d.over == nil || d.manifest.Digest == "" || !unguarded.HasCompany(ctx) {
		return false
	}
	quiet, start := min(max(quietFactor*d.took, minQuiet), maxQuiet), time.Now()
	for changed := start; time.Since(start) < maxWatch && backend.Pause(ctx, quiet/4) == nil; {
		isQuiet := time.Since(changed) > quiet
		version, err := unguarded.Version(ctx)
		if err == nil && version == *d.over && !isQuiet {
			continue
		} else if err != nil || version == *d.over || d.read(ctx) != nil {
			return false
		}
		if contents, _ := sharedcache.Parse(d.held.Config); !slices.Contains(contents.Exports, id) {
			return true
		}
		changed, d.manifest = time.Now(), d.held.Manifest
	}
	return false
}
