package sequences

// This file runs a sequence on one daemon.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/moby/buildkit/client"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const (
	// patience is how long an action may take before it counts as a hang.
	patience = 2 * time.Minute
	// idleDelay replaces the delay before background work, for a daemon that is going to idle.
	idleDelay = 200 * time.Millisecond
	pollEvery = 10 * time.Millisecond
)

// world holds the state that all players share.
type world struct {
	registry *harness.Registry
	azurite  *harness.Azurite // nil unless the caches are on GitHub
	bases    baseLayers
	players  atomic.Int64
	// listings maps a blob's digest to its layerListing.
	listings sync.Map
}

// outcome is what one action did.
type outcome struct {
	err    error
	builds []result
	// copied lists the COPY steps that ran in any of the builds.
	copied []string
	// wentNative says that an idle daemon replaced mounts with directories.
	wentNative bool
	// copiedInBulk says that the FUSE server wrote the files of a COPY.
	copiedInBulk bool
	// stored has the blobs of the layers that the daemon holds after a build, by a digest that is the same on every daemon.
	stored map[digest.Digest][]layerListing
}

// recording holds the outcomes of a sequence on one daemon. It ends at the first action that failed.
type recording struct {
	outcomes []outcome
	log      string
}

// player runs a sequence on one daemon, with its own caches and images.
type player struct {
	*world
	program harness.Program
	// namespace is the prefix of the player's repository names.
	namespace string
	gitHubURL string
	// clientDir holds the build context, the type=local caches and the outputs. daemonDir holds the daemon's state.
	clientDir, daemonDir string
	daemon               *harness.Daemon
	client               *client.Client
	log                  strings.Builder
}

// play runs the actions on one daemon. It returns an error only if the test's own setup or cleanup fails.
func (w *world) play(ctx context.Context, program harness.Program, actions []action) (r recording, err error) {
	p := &player{world: w, program: program, namespace: fmt.Sprint("player", w.players.Add(1))}
	if w.azurite != nil {
		stop, err := p.startGitHub(ctx)
		if err != nil {
			return r, err
		}
		defer stop()
	}
	if p.clientDir, err = host.TempDir(); err != nil {
		return r, err
	}
	defer func() {
		err = errors.Join(err, p.stop(), host.RemoveAll(p.clientDir), p.removeState())
		r.log = p.log.String()
	}()
	if err := p.start(ctx, actions); err != nil {
		return r, err
	}
	for i := range actions {
		o := p.act(ctx, actions[i], actions[i+1:])
		r.outcomes = append(r.outcomes, o)
		if o.err != nil {
			break
		}
	}
	return r, nil
}

func (p *player) act(ctx context.Context, a action, later []action) (o outcome) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	switch a.kind {
	case edit: // nothing to do, because each build writes its own source
	case build:
		began := time.Now()
		if o.builds, o.err = p.buildAll(ctx, a); o.err == nil {
			o.copied, o.err = p.copiedSince(ctx, began)
			o.copiedInBulk, o.stored = p.copiedInBulkSince(began), p.storedLayers()
		}
	case pruneAll:
		o.err = p.prune(ctx)
	case pruneCacheMounts:
		o.err = p.prune(ctx, "type==exec.cachemount")
	case restart:
		if p.azurite != nil { // no restart: tokens are not saved, so lazy layers would miss without an import
			break
		}
		o.err = errors.Join(p.awaitRelease(ctx), p.stop(), p.start(ctx, later))
	case freshState:
		o.err = errors.Join(p.stop(), p.removeState(), p.start(ctx, later))
	case idle:
		o.wentNative = p.idle()
	}
	return o
}

// start starts the daemon. Background work is effectively disabled, unless an idle action comes before the next
// restart.
func (p *player) start(ctx context.Context, coming []action) (err error) {
	delay := time.Hour
	next := slices.IndexFunc(coming, func(a action) bool { return a.kind == idle || a.kind == restart || a.kind == freshState })
	if next >= 0 && coming[next].kind == idle {
		delay = idleDelay
	}
	if p.daemonDir == "" {
		if p.daemonDir, err = host.TempDir(); err != nil {
			return err
		}
	}
	p.daemon, err = host.StartDaemon(harness.DaemonOptions{
		// Garbage collection measures an unused cache mount by opening it. A step that starts then gets a new mount, in stock too.
		Flags:   []string{"--oci-worker-gc=false"},
		Program: p.program, Dir: p.daemonDir, Env: append([]string{"LAZYLAYER_TEST_DELAY=" + delay.String(), "LAZYLAYER_COMPLETE_AFTER=" + delay.String(), collectRarely,
			fmt.Sprint("LAZYLAYER_UPGRADE_CACHE=", p.azurite != nil)}, onlyLoopback...),
	})
	if err == nil {
		p.client, err = client.New(ctx, p.daemon.Address)
	}
	return err
}

func (p *player) stop() (err error) {
	if p.client != nil {
		err = p.client.Close()
	}
	if p.daemon != nil {
		err = errors.Join(err, p.daemon.Stop())
		p.log.WriteString(p.daemon.Log())
	}
	p.client, p.daemon = nil, nil
	return err
}

func (p *player) removeState() error {
	dir := p.daemonDir
	if p.daemonDir = ""; dir == "" {
		return nil
	}
	return host.RemoveAll(dir)
}

func (p *player) buildAll(ctx context.Context, a action) ([]result, error) {
	if err := p.writeSource(a.source); err != nil {
		return nil, err
	}
	results, errs := make([]result, len(a.builds)), make([]error, len(a.builds))
	var builds sync.WaitGroup
	for i, r := range a.builds {
		builds.Go(func() { results[i], errs[i] = p.build(ctx, r) })
	}
	builds.Wait()
	return results, errors.Join(errs...)
}

// copiedSince finds the COPY steps that ran, from the records that they leave, since they print nothing. The progress
// output is unreliable for this: if two builds share a step, each may or may not be told that it was cached.
func (p *player) copiedSince(ctx context.Context, began time.Time) (steps []string, err error) {
	records, err := p.client.DiskUsage(ctx)
	for _, r := range records {
		if _, step, _ := strings.Cut(r.Description, "] "); strings.HasPrefix(step, "COPY ") && r.CreatedAt.After(began) {
			steps = append(steps, step)
		}
	}
	return steps, err
}

// copiedInBulkSince relies on the directory in which each bulk copy creates and removes its markers. A bulk copy that
// then gives up says so in the log, which fails the test.
func (p *player) copiedInBulkSince(began time.Time) bool {
	markers, err := os.Stat(filepath.Join(p.daemon.StateDir, "lazylayer-v1/copy-markers"))
	return err == nil && markers.ModTime().After(began)
}

// storedLayers reads the daemon's content store, which is the only place that shows what a daemon has downloaded.
func (p *player) storedLayers() map[digest.Digest][]layerListing {
	worker := "lazylayer-v1/runc-stargz"
	if p.program == harness.Buildkitd {
		worker = "runc-overlayfs"
	}
	dir := filepath.Join(p.daemon.StateDir, worker, "content/blobs/sha256")
	read := func(blob digest.Digest) ([]byte, error) { return os.ReadFile(filepath.Join(dir, blob.Encoded())) }
	layers := map[digest.Digest][]layerListing{}
	blobs, _ := os.ReadDir(dir) // a daemon that has stored nothing lacks the directory
	for _, blob := range blobs {
		// Most other blobs are JSON, and any blob may be collected meanwhile.
		if listing, err := p.listLayer(read, digest.NewDigestFromEncoded(digest.SHA256, blob.Name())); err == nil {
			content := digest.FromString(strings.Join(listing.files, "\n"))
			layers[content] = append(layers[content], listing)
		}
	}
	return layers
}

func (p *player) contextDir() string { return filepath.Join(p.clientDir, "context") }

// writeSource writes the Dockerfile and the context. Each version of a file gets its own fixed modification time, so
// that BuildKit detects the change.
func (p *player) writeSource(s source) error {
	dir := p.contextDir()
	dockerfile := strings.ReplaceAll(s.dockerfile, registryPlaceholder, p.registry.Address)
	err := errors.Join(os.MkdirAll(filepath.Join(dir, "dir"), 0o755), os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte(dockerfile), 0o644))
	epoch := time.Unix(1700000000, 0)
	for i, name := range contextFiles {
		path, modified := filepath.Join(dir, name), epoch.Add(time.Duration(s.versions[i])*time.Second)
		content := fmt.Appendln(nil, name, s.versions[i])
		if name == codeFile {
			content = append(content, s.bug...)
		}
		err = errors.Join(err, os.WriteFile(path, content, 0o644), os.Chtimes(path, modified, modified))
	}
	return errors.Join(err, os.Chtimes(filepath.Join(dir, "dir"), epoch, epoch))
}

// awaitRelease waits until the builds have released their records, which happens only after the builds return.
func (p *player) awaitRelease(ctx context.Context) error {
	for ; ; time.Sleep(pollEvery) {
		records, err := p.client.DiskUsage(ctx)
		if err != nil {
			return fmt.Errorf("waiting until no record is in use: %w", err)
		}
		if !slices.ContainsFunc(records, func(r *client.UsageInfo) bool { return r.InUse }) {
			return nil
		}
	}
}

// prune repeats until no record matches, because pruning skips records that are in use.
func (p *player) prune(ctx context.Context, filters ...string) error {
	for ; ; time.Sleep(pollEvery) {
		if err := p.client.Prune(ctx, nil, client.PruneAll, client.WithFilter(filters)); err != nil {
			return fmt.Errorf("pruning until no record is left: %w", err)
		}
		if left, err := p.client.DiskUsage(ctx, client.WithFilter(filters)); err != nil || len(left) == 0 {
			return err
		}
	}
}

// idle gives the daemon time for its background work. The work need not finish, because the next build must be
// correct whenever it starts.
func (p *player) idle() (wentNative bool) {
	if p.program == harness.Buildkitd {
		return false
	}
	const finished, gaveUp = "every layer is a native directory", "stays on FUSE"
	before := len(p.daemon.Log())
	time.Sleep(idleDelay + 5*pollEvery)
	for deadline := time.Now().Add(5 * time.Second); time.Now().Before(deadline); time.Sleep(pollEvery) {
		if log := p.daemon.Log()[before:]; strings.Contains(log, finished) || strings.Contains(log, gaveUp) || p.daemon.Holdings().Mounts == 0 {
			break
		}
	}
	return strings.Contains(p.daemon.Log(), finished)
}
