package exporter

// This file adds lazylayer's own parts to a plan that has BuildKit's records.

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/profiles"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// maxProfileBytes limits how much profiles add to a manifest, because every import downloads the manifest.
const maxProfileBytes = 256 << 10

// completePlan adds the parts that do not depend on what the name holds.
func (e *export) completePlan(ctx context.Context) {
	p := &e.plan
	if !p.isChunked {
		return
	} else if e.merges() {
		p.dropStaleKeys()
	}
	if compress.IsChunked(e.compression) {
		e.preferIndexedBlobs(ctx)
		e.addOriginals(ctx)
	} else {
		e.addIndexedCopies()
	}
	p.records = append(p.records, record{part: compressionsPart, key: backend.ChunkedRecord})
	e.addAnnotations(ctx)
	e.addStarts(ctx)
	e.listSteps(ctx)
	e.summarize(ctx)
}

func oneBlob(desc ocispec.Descriptor, provider content.InfoReaderProvider) *solver.Remote {
	return &solver.Remote{Descriptors: []ocispec.Descriptor{desc}, Provider: provider}
}

// preferIndexedBlobs replaces plain layers with the indexed blob of the same tar. BuildKit compares only media types
// when it re-exports imported results, so it mistakes plain zstd for zstd:chunked. The function also prefers the blobs
// of this build's zstd:chunked images, so that later builds need not convert them.
func (e *export) preferIndexedBlobs(ctx context.Context) {
	indexed, seen := map[digest.Digest]*solver.Remote{}, map[digest.Digest]bool{} // by diff ID, and by blob
	for _, chain := range e.plan.chains() {
		for _, desc := range chain.Descriptors {
			if !seen[desc.Digest] && chunked.Is(desc) && e.isMadeHere(ctx, desc) {
				indexed[manifests.DiffID(desc)] = oneBlob(desc, chain.Provider)
			}
			seen[desc.Digest] = seen[desc.Digest] || chunked.Is(desc)
		}
	}
	betterThan := func(desc ocispec.Descriptor) *solver.Remote {
		ofImage, ok := builds.Exporting(ctx).ForImages.Load(manifests.DiffID(desc))
		if ok && ofImage.Digest != desc.Digest && e.isMadeHere(ctx, ofImage) {
			return oneBlob(ofImage, e.Store)
		} else if chunked.Is(desc) {
			return nil
		}
		return indexed[manifests.DiffID(desc)]
	}
	for _, chain := range e.plan.chains() { // Add has made these copies, and nothing else points to them
		provider := contentutil.NewMultiProvider(chain.Provider)
		for i, desc := range chain.Descriptors {
			if better := betterThan(desc); better != nil {
				chain.Descriptors[i], chain.Provider = better.Descriptors[0], provider
				provider.Add(better.Descriptors[0].Digest, better.Provider)
			}
		}
	}
}

// isMadeHere reports whether this daemon compressed the blob. Only then is its diff ID verified rather than claimed.
func (e *export) isMadeHere(ctx context.Context, desc ocispec.Descriptor) bool {
	info, err := e.Store.Info(ctx, desc.Digest)
	proved := digest.Digest(info.Labels[labels.LabelUncompressed])
	return err == nil && proved != "" && proved == manifests.DiffID(desc)
}

// offerCopies notes a chain's zstd:chunked blobs, for addIndexedCopies.
func (e *export) offerCopies(chain *solver.Remote) {
	for _, desc := range chain.Descriptors {
		if chunked.Is(desc) {
			e.copies.Store(manifests.DiffID(desc), e.Downloader.ForExport(oneBlob(desc, chain.Provider)))
		}
	}
}

// addIndexedCopies adds a record for each listed layer that has no index of its own.
func (e *export) addIndexedCopies() {
	for _, chain := range e.plan.chains() {
		for _, desc := range slices.DeleteFunc(slices.Clone(chain.Descriptors), chunked.Is) {
			diffID := manifests.DiffID(desc)
			if indexed, ok := e.copies.LoadAndDelete(diffID); ok {
				e.plan.records = append(e.plan.records, blobRecord(indexesPart, manifests.IndexedCopyRecord(diffID), indexed))
			}
		}
	}
}

// addAnnotations gives each blob one set of annotations, and restores those that BuildKit does not store.
func (e *export) addAnnotations(ctx context.Context) {
	annotations, isIndexed := map[digest.Digest]map[string]string{}, map[digest.Digest]bool{}
	for _, chain := range e.plan.chains() {
		for _, desc := range chain.Descriptors {
			if chunked.Is(desc) && !isIndexed[desc.Digest] {
				ref, _ := chunked.RefOf(desc)
				ref = e.Blobs.WithTailSize(ctx, desc.Digest, ref)
				annotations[desc.Digest] = chunked.Announce(desc, chunked.Annotations(ref)).Annotations
				isIndexed[desc.Digest] = true
			} else if annotations[desc.Digest] == nil {
				annotations[desc.Digest] = maps.Clone(desc.Annotations)
			}
		}
	}
	e.plan.annotations = annotations
}

// addStarts notes how the tars of the steps' layers start, so that a later build can tell when a step repeats one.
func (e *export) addStarts(ctx context.Context) {
	build := builds.Exporting(ctx)
	starts := build.ImportedStarts()
	maps.Insert(starts, build.Starts.Range)
	for _, chain := range e.plan.chains() {
		for _, desc := range chain.Descriptors {
			if diffID := manifests.DiffID(desc); starts[diffID] != "" {
				e.plan.addNote(profilesPart, backend.StartNote(diffID, starts[diffID]))
				delete(starts, diffID)
			}
		}
	}
}

// addMounts makes each cache mount a part. The build's own are worth the most, and the one that was used last is the last to go.
func (e *export) addMounts(p *plan, mounts cachemounts.Export) {
	if len(mounts.Unread) > 0 {
		p.records = append(p.records, e.recordsOf(mountsPart, mounts.Unread...)...)
		if !e.hasFailed {
			p.optional = append(p.optional, mountsPart)
		}
	}
	for i, saved := range slices.Backward(mounts.Mounts) {
		added := mount{part: part("cache mount " + saved.String()), number: i, ran: saved.Ran}
		if saved.IsSpare {
			added.replacedBy = added.part
		}
		if saved.IsHeld {
			added.part += part(fmt.Sprintf(" (the copy %.19s)", saved.Listing.Digest))
		} else {
			p.optional = append(p.optional, added.part)
		}
		added.records = e.recordsOf(added.part, saved.Records()...)
		p.mounts = append(p.mounts, added)
	}
	p.unstored = mounts.Unstored
	p.tableOf = func(kept []mount) (record, error) {
		var listed []cachemounts.Exported
		for _, m := range kept {
			listed = append(listed, mounts.Mounts[m.number])
		}
		table, err := cachemounts.TableOf(listed)
		return e.recordsOf(required, table)[0], err
	}
}

func (e *export) recordsOf(of part, stored ...cachemounts.Record) (records []record) {
	for _, r := range stored {
		var provider content.InfoReaderProvider = madeBlob{r.Made}
		if r.Made == nil {
			provider = e.Blobs.CopyAt(r.Blob, nil)
		}
		records = append(records, blobRecord(of, compat.RootRecordDigest(r.Key), oneBlob(r.Blob, provider)))
	}
	return records
}

// repackMounts replaces the records of the mounts that have smaller packs since a server refused theirs. It reports
// whether there are any.
func (e *export) repackMounts(ctx context.Context, p plan, mounts cachemounts.Export, lost lostBlobs) bool {
	if !mounts.Repack(ctx, func(blob digest.Digest) bool { return mayBeTooLarge(lost[blob]) }) {
		return false
	}
	for i, m := range p.mounts { // every copy of the plan shares this slice
		p.mounts[i].records = e.recordsOf(m.part, mounts.Mounts[m.number].Records()...)
	}
	return true
}

// listSteps also lists the steps that a failed build has not finished.
func (e *export) listSteps(ctx context.Context) {
	layers := map[digest.Digest][]ocispec.Descriptor{} // by step
	if e.hasFailed {
		for _, step := range builds.Exporting(ctx).NeededSteps() {
			layers[step.Digest()] = nil
		}
	}
	for _, r := range e.plan.records {
		for _, result := range r.results {
			if result.EdgeVertex != "" && result.EdgeIndex == 0 {
				layers[result.EdgeVertex] = result.Result.Descriptors
			}
		}
	}
	e.steps = explain.StepList(ctx, layers, e.isMax)
}

// addStepList stores the list as the selector of a link between two records.
func (e *export) addStepList(p *plan, others backend.Listing) {
	const recordsSize = 2 << 10
	config, _ := json.Marshal(others.Config) // encoding this type cannot fail
	if text := e.steps.Encode(compat.MaxCacheDocumentSize - len(config) - recordsSize); text != "" && len(e.steps.Steps) > 0 {
		p.addText(stepListPart, steplist.AnchorKey, steplist.RecordDigest, text)
	}
}

// addProfiles annotates each layer with what steps have read of it: here, in the imported caches and in the one that the
// export adds to.
func (e *export) addProfiles(ctx context.Context, p *plan, others backend.Listing, held map[digest.Digest]ocispec.Descriptor) {
	const envelopeSize, keySize = 4 << 10, len(`,"":""` + chunked.ProfileAnnotation)
	room, mentions := compat.MaxCacheDocumentSize-envelopeSize, map[digest.Digest]int{}
	for _, listed := range others.Config.Layers { // a blob is listed once for each chain that ends in it
		encoded, _ := json.Marshal(others.Blobs[listed.Blob].Descriptor)
		room -= len(encoded) + len(",")
		mentions[listed.Blob]++
	}
	room, p.profiles = min(room, maxProfileBytes), map[digest.Digest]string{}
	if e.Layers != nil {
		e.Layers.AwaitProfiles()
	}
	for _, listed := range others.Config.Layers { // the latest builds first, and their lower layers, which more steps read
		blob, count := listed.Blob, mentions[listed.Blob]
		delete(mentions, blob)
		if _, hasIndex := chunked.RefOf(others.Blobs[blob].Descriptor); count == 0 || !hasIndex {
			continue
		}
		described, _ := e.Locations.Describe(blob)
		profile := profiles.Merge(described.Profile, builds.Exporting(ctx).ImportedProfile(blob))
		profile = profiles.ForExport(profiles.Merge(profile, chunked.ProfileOf(held[blob])), room/count-keySize, time.Now())
		if profile != "" {
			p.profiles[blob] = profile
			room -= count * (keySize + len(profile))
		}
	}
}
