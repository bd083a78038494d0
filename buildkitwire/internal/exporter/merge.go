package exporter

// This file adds to a plan what its name already holds. None of that is downloaded or uploaded.

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/steplist"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// maxExports is how many exports can follow one while it watches its name, before it takes itself for lost.
const maxExports = 32

// merging is a plan over one snapshot.
type merging struct {
	plan
	mounts cachemounts.Export
	// notes are for the user, once the plan has been written.
	notes []string
}

func (e *export) summarize(ctx context.Context) {
	build := builds.Exporting(ctx)
	summary := sharedcache.Summary{Job: build.Job, Used: build.Start.UTC(), HasFailed: e.hasFailed}
	build.Try(func() { summary.Steps, summary.Files = explain.Of(build).Identify(ctx) })
	summary.Steps = steplist.HashOf(string(summary.Steps), fmt.Sprint(e.isMax)) // mode=min must not replace mode=max
	summary.Files = summary.Files[:min(len(summary.Files), sharedcache.MaxFiles)]
	e.plan.summary, e.id = &summary, steplist.HashOf(build.Request.GetRef())
}

// planOver completes the export's plan. held is the zero value if the export replaces what the name holds.
func (e *export) planOver(ctx context.Context, held sharedcache.Snapshot, own cachemounts.Export) (merging, error) {
	m := merging{plan: e.plan.clone()}
	contents, err := sharedcache.Parse(held.Config)
	if err != nil {
		m.notes = append(m.notes, fmt.Sprintf("what the cache held is dropped, since %v", err))
	}
	m.mounts = e.withHeldMounts(ctx, own, contents, held.Blobs)
	e.addMounts(&m.plan, m.mounts)
	if !m.isChunked {
		return m, nil
	}
	// The step list and the profiles shrink to the room that the other parts leave.
	listing, err := m.listing(ctx)
	if err != nil && !isRefusal(err) {
		return m, err
	}
	e.addStepList(&m.plan, listing)
	if err := e.addHeld(ctx, &m, contents, held.Blobs); err != nil {
		return m, err
	}
	listing, err = m.listing(ctx)
	if err != nil && !isRefusal(err) {
		return m, err
	}
	e.addProfiles(ctx, &m.plan, listing, held.Blobs)
	return m, nil
}

// withHeldMounts keeps the cache's mounts as they are if their table is out of reach.
func (e *export) withHeldMounts(ctx context.Context, own cachemounts.Export, contents sharedcache.Contents,
	blobs map[digest.Digest]ocispec.Descriptor,
) cachemounts.Export {
	table, ok := blobs[contents.Mounts[compat.RootRecordDigest(storedmount.TableKey)]]
	if !ok {
		return own.Merged(nil)
	}
	state := cachemounts.Of(builds.Exporting(ctx))
	held, err := state.ReadTable(ctx, table, *e.uploader.target.Location)
	if err == nil {
		return own.Merged(slices.DeleteFunc(held, func(stored storedmount.Stored) bool {
			return slices.ContainsFunc(stored.Blobs(), func(blob storedmount.Blob) bool { return blobs[blob.Digest].Digest == "" })
		}))
	}
	var parts []ocispec.Descriptor
	for _, blob := range slices.Sorted(maps.Values(contents.Mounts)) {
		if desc, ok := blobs[blob]; ok && blob != table.Digest {
			parts = append(parts, desc)
		}
	}
	return state.PassOnUnread(ctx, "the cache", table, parts, err)
}

// addHeld adds the builds that this one does not replace, and then applies the limits to them and to their mounts.
func (e *export) addHeld(ctx context.Context, m *merging, contents sharedcache.Contents, blobs map[digest.Digest]ocispec.Descriptor) error {
	own, err := m.ownBuild(ctx)
	if err != nil {
		return err
	}
	if last := contents.LatestOf(own.ID); last.ID == own.ID && last.HasFailed == own.HasFailed && own.HasSameRecords(last) {
		m.isUnchanged = own.Used.Sub(last.Used) < min(time.Hour, e.sharing.maxAge/100) &&
			last.Used.Equal(contents.Builds[0].Used) && !slices.Contains(contents.Exports, e.id)
		if m.isUnchanged {
			own.Used = last.Used
		}
	}
	if m.exports = contents.Exports; !m.isUnchanged && e.merges() {
		m.exports = slices.Insert(slices.Clone(m.exports[:min(len(m.exports), maxExports-1)]), 0, e.id)
	}
	hasImports, imported := len(builds.Exporting(ctx).Request.GetCache().GetImports()) > 0, builds.Exporting(ctx).ImportedBuilds()
	kept, crowdedOut := own.Succeed(contents.Builds, func(other sharedcache.Summary) bool {
		isSame := func(s sharedcache.Summary) bool { return s.ID == other.ID && s.Used.Equal(other.Used) }
		return hasImports && !slices.ContainsFunc(imported, isSame)
	})
	m.summary = &own.Summary
	if len(crowdedOut) > 0 {
		m.notes = append(m.notes, fmt.Sprintf("an earlier build of this job is dropped: a cache keeps %d", sharedcache.MaxBuildsOfJob))
	}
	m.held = blobs
	m.noteOwnBlobs()
	for i, build := range withFewerLists(kept) {
		if build.Used.IsZero() { // from now on it ages
			build.Used = own.Used.Add(-time.Second)
		}
		name := fmt.Sprintf("the build of job %.200q from %s (%d)", build.Name, build.Used.Format(time.RFC3339), i+1)
		if build.ID == "" {
			name = "the steps that it had from another builder"
		}
		m.builds = append(m.builds, heldBuild{part(name), build, slices.Collect(maps.Values(build.Layers()))})
	}
	e.applyLimits(m, blobs)
	return nil
}

func (m *merging) noteOwnBlobs() {
	for _, mount := range m.mounts.Mounts {
		for _, blob := range mount.Blobs() {
			if !mount.IsHeld {
				m.own[blob.Digest] = blob.Size
			}
		}
	}
	for _, chain := range m.chains() {
		for _, desc := range chain.Descriptors {
			m.own[desc.Digest] = desc.Size
		}
	}
}
