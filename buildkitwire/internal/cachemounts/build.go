package cachemounts

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/storedmount"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Build is the cache mount state of one Solve call.
type Build struct {
	*builds.Build
	manager *Manager
	exports []*ExportOptions // the options of the exports that ask for cache mounts
	// refusesMounts is set if one of the build's imports turns cache mounts off.
	refusesMounts bool
	costsBefore   map[digest.Digest]layer.Cost
	saves         syncmap.Map[saveKey, func() (storedmount.Saved, error)]
	// saving lets only one mount be saved at a time. One save already uses every core, and each save holds a tree and
	// buffers in memory.
	saving sync.Mutex
	// hits has the outcome of checkHit for each step. needs has, by ID, the marks that a mount must start with.
	hits      syncmap.Map[digest.Digest, func() error]
	needs     syncmap.Map[string, []mark]
	reserving sync.Mutex
	ran       syncmap.Map[mark, struct{}]

	mu       sync.Mutex
	imports  []*importedCache        // in the order in which the build names them
	mounts   []*mount                // the mounts that the build's steps have opened
	retired  map[string]bool         // by ID
	failures map[digest.Digest]error // why each stored blob could not be used
	// damaged has the listings of the stored mounts in which a read has met damage.
	damaged map[digest.Digest]bool
	reports []*report
	scratch []io.Closer
}

// Begin is a [builds.Feature]. It returns an error for invalid cache attributes.
func (m *Manager) Begin(tracked *builds.Build) (builds.State, error) {
	if err := checkOtherOptions(tracked.Request); err != nil {
		return nil, err
	}
	request := tracked.Request.GetCache()
	b := &Build{
		Build: tracked, manager: m, costsBefore: m.Table.Costs(), retired: map[string]bool{}, failures: map[digest.Digest]error{},
		damaged: map[digest.Digest]bool{},
	}
	for _, cache := range request.GetImports() {
		options, err := parseImport(cache.GetAttrs())
		if err != nil {
			return nil, err
		}
		b.refusesMounts = b.refusesMounts || !options.isOn
	}
	for _, cache := range request.GetExports() {
		options, err := m.ParseExport(cache.GetAttrs())
		if err != nil {
			return nil, err
		}
		if options == nil {
			continue
		} else if cache.GetType() != "inline" {
			b.exports = append(b.exports, options)
		} else if _, isAsked := cache.GetAttrs()[switchAttribute]; isAsked {
			return nil, errors.New("an inline cache cannot hold cache mounts: export a registry cache beside it")
		}
	}
	return b, nil
}

// Of returns a running build's state.
func Of(tracked *builds.Build) *Build { return builds.StateOf[*Build](tracked) }

// End frees the packs that the build has made.
func (b *Build) End() {
	ctx := context.WithoutCancel(b.Context())
	b.markLostWriters(ctx)
	b.manager.forgetEndedSteps()
	b.manager.ForgetPruned(ctx)
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, file := range b.scratch {
		_ = file.Close() // the file is unlinked, and is never read again
	}
}

// CopyFromClient fully extracts the mounts that the build started from a cache on its client, because the client is
// about to disconnect.
func (b *Build) CopyFromClient(ctx context.Context) {
	for _, m := range b.openedMounts() {
		if s, _ := stateOf(m.record); s.stored() != nil && b.manager.Locations.Get(s.stored().Listing.Digest).IsOnlyOnClients() {
			m.completeIfFree(ctx, false)
		}
	}
}

func (b *Build) importsMounts() bool { return len(b.importedCaches()) > 0 }

// HasOpenedMounts reports whether any of the build's steps has run with a cache mount.
func (b *Build) HasOpenedMounts() bool { return len(b.openedMounts()) > 0 }

func (b *Build) openedMounts() []*mount {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.mounts)
}

// noteFailure keeps the build from restoring any stored mount that contains one of the given blobs.
func (b *Build) noteFailure(cause error, blobs ...storedmount.Blob) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, blob := range blobs {
		b.failures[blob.Digest] = cause
	}
}

// noteFailedRead decides what the build does with a stored mount after a read from it has failed. If the mount is damaged,
// it is extracted, which leaves out the damaged files. Otherwise it is not tried again.
func (b *Build) noteFailedRead(stored storedmount.Stored, cause error) {
	if layer.ErrorIn(cause) == nil || !storedmount.IsDamage(cause) {
		b.noteFailure(cause, stored.Blobs()...)
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.damaged[stored.Listing.Digest] = true
}

func (b *Build) hasMetDamageIn(stored storedmount.Stored) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.damaged[stored.Listing.Digest]
}

// failureOf returns why the build could not use a stored mount, or nil.
func (b *Build) failureOf(stored storedmount.Stored) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, blob := range stored.Blobs() {
		if cause := b.failures[blob.Digest]; cause != nil {
			return cause
		}
	}
	return nil
}

// mayUse is false for a stored mount that is damaged, or that --no-cache has retired.
func (b *Build) mayUse(stored storedmount.Stored) bool {
	cause := b.failureOf(stored)
	return !b.isRetired(stored.ID) && (cause == nil || !storedmount.IsDamage(cause))
}

func (b *Build) isRetired(id string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.retired[id]
}

func warning(what string, cause error) string { return fmt.Sprintf("%s: %.400q", what, cause.Error()) }

// warn writes a warning to the progress output of ctx, to the log, and to the builds' summaries.
func warn(ctx context.Context, users []*Build, what string, cause error) {
	line := warning(what, cause)
	bklog.G(ctx).Warn(line)
	builds.Show(ctx, line)
	for _, b := range users {
		b.Warn(line)
	}
}
