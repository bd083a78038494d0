package exporter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// part is something that a cache can do without. Its text completes "the cache is exported without".
type part string

const (
	required part = ""
	// profilesPart also has the notes on the layers' starts. Both only save time.
	profilesPart  part = "its access profiles"
	stepListPart  part = "its list of steps"
	originalsPart part = "the image's own blobs"
	indexesPart   part = "its indexes"
	// compressionsPart has the records that say which layers a later output must compress again.
	compressionsPart part = "its notes on the image's compression"
	// summaryPart says which job the build is, and when it ran.
	summaryPart part = "its summary of this build"
	// mountsPart has the mounts of an import that could not be read. Any other mount is a part of its own.
	mountsPart part = "its cache mounts"
)

// plan is everything that an export would like to write. Only the methods that add to it change it. The others return
// a changed copy, so an attempt leaves no trace in the next one.
type plan struct {
	records []record // each after its inputs
	// annotations replaces the annotations of the blobs that it lists.
	annotations map[digest.Digest]map[string]string
	profiles    map[digest.Digest]string
	isChunked   bool
	mounts      []mount
	// tableOf returns the record that lists the mounts that are left.
	tableOf func([]mount) (record, error)

	// summary is nil unless the cache has one for each build.
	summary  *sharedcache.Summary
	unstored []steplist.Hash
	// builds and exports are kept from what the name holds, and held has its blobs. own has the sizes of the build's own
	// blobs. The store is asked only for those, which also renews them in a bucket.
	builds  []heldBuild
	exports []steplist.Hash
	held    map[digest.Digest]ocispec.Descriptor
	own     map[digest.Digest]int64

	// optional lists the parts that can be left out, the least valuable first.
	optional []part
	// leftOut and lost say why a part or a blob is not written.
	leftOut map[part]error
	lost    map[digest.Digest]error
}

// record is a cache key with its results. A result is a chain of blobs.
type record struct {
	part    part
	key     digest.Digest
	inputs  [][]link
	results []solver.CacheExportResult
	// isBacklink is set for a record that BuildKit has found by following links back. See backlinks.go.
	isBacklink, isDropped bool
}

type link struct {
	record   int
	selector string
}

// mount is a cache mount. It is written with all of its records or not at all.
type mount struct {
	part    part
	number  int // its position in the list from cachemounts
	records []record
	ran     []steplist.Hash
}

// heldBuild is another build. It is written whole or not at all.
type heldBuild struct {
	part part
	sharedcache.Build
	blobs []digest.Digest
}

// handle is how BuildKit refers to a record that it has added.
type handle struct {
	solver.CacheExporterRecordBase
	record int
}

// Add adds a required record.
func (p *plan) Add(key digest.Digest, deps [][]solver.CacheLink, results []solver.CacheExportResult) (
	solver.CacheExporterRecord, bool, error,
) {
	if strings.HasPrefix(key.String(), "random:") { // as in stock, because such a key can never match
		return nil, false, nil
	}
	added := record{key: key, inputs: make([][]link, len(deps)), results: results, isBacklink: results == nil}
	for i, links := range deps {
		for _, l := range links {
			added.inputs[i] = append(added.inputs[i], link{l.Src.(*handle).record, l.Selector})
		}
	}
	p.records = append(p.records, added)
	return &handle{record: len(p.records) - 1}, true, nil
}

// blobRecord returns a record without inputs, whose result is one blob.
func blobRecord(of part, key digest.Digest, blob *solver.Remote) record {
	return record{part: of, key: key, results: []solver.CacheExportResult{{Result: blob}}}
}

// addText stores a text as the selector of a link, from the record with the key anchor to the record with the given digest.
func (p *plan) addText(of part, anchor, end digest.Digest, text string) {
	first := len(p.records)
	p.records = append(p.records,
		record{part: of, key: compat.RootRecordDigest(anchor)}, record{part: of, key: end, inputs: [][]link{{{first, text}}}})
}

func (p *plan) addNote(of part, note string) {
	p.addText(of, backend.NotesKey, backend.NoteRecord, note)
}

// chains returns the result of each record.
func (p *plan) chains() (all []*solver.Remote) {
	for _, r := range p.records {
		for _, result := range r.results {
			all = append(all, result.Result)
		}
	}
	return all
}

func (r record) needs(blob digest.Digest) bool {
	return slices.ContainsFunc(r.results, func(result solver.CacheExportResult) bool {
		return slices.ContainsFunc(result.Result.Descriptors, func(desc ocispec.Descriptor) bool { return desc.Digest == blob })
	})
}

// partOf returns the part that a blob is written for. ok is false for the config and the table of mounts, which depend
// on the whole plan.
func (p plan) partOf(blob digest.Digest) (found part, ok bool) {
	all := slices.Clone(p.records)
	for _, m := range p.mounts {
		all = append(all, m.records...)
	}
	for _, r := range all {
		if r.needs(blob) && (!ok || r.part == required) {
			found, ok = r.part, true
		}
	}
	return found, ok
}

// clone returns a plan to which parts can be added.
func (p plan) clone() plan {
	p.records, p.own = slices.Clip(p.records), map[digest.Digest]int64{}
	return p
}

func (p plan) without(omitted part, cause error) plan {
	p.leftOut = merged(p.leftOut, map[part]error{omitted: cause})
	return p
}

func (p plan) with(restored part) plan {
	p.leftOut = maps.Clone(p.leftOut)
	delete(p.leftOut, restored)
	return p
}

func (p plan) withoutBlobs(lost map[digest.Digest]error) plan {
	p.lost = merged(p.lost, lost)
	return p
}

func merged[Key comparable](old, added map[Key]error) map[Key]error {
	all := maps.Clone(added)
	maps.Copy(all, old)
	return all
}

// lossOf returns why a mount is not written, or nil.
func (p plan) lossOf(m mount) error {
	loss := p.leftOut[m.part]
	for _, r := range m.records {
		loss = cmp.Or(loss, p.lossIn(r.results[0]))
	}
	return loss
}

func (p plan) lossIn(result solver.CacheExportResult) (loss error) {
	for _, desc := range result.Result.Descriptors {
		loss = cmp.Or(loss, p.lost[desc.Digest])
	}
	return loss
}

// listing returns what is left of the plan.
func (p plan) listing(ctx context.Context) (backend.Listing, error) {
	listing, err := p.ownListing(ctx)
	if err == nil && p.summary != nil {
		listing.Config, err = p.withHeldBuilds(listing.Config)
	}
	if err != nil {
		return backend.Listing{}, err
	}
	for _, layer := range listing.Config.Layers {
		listed, isOwn := listing.Blobs[layer.Blob]
		if !isOwn {
			listed.Descriptor = p.held[layer.Blob]
		}
		listed.Descriptor = p.annotated(listed.Descriptor)
		listing.Blobs[layer.Blob] = listed
	}
	return listing, nil
}

// ownBuild returns the build's own share of the cache.
func (p plan) ownBuild(ctx context.Context) (sharedcache.Build, error) {
	p.mounts = nil
	listing, err := p.ownListing(ctx)
	if err != nil {
		return sharedcache.Build{}, err
	}
	contents, err := sharedcache.Parse(listing.Config)
	own := contents.LatestOf("")
	own.Summary = *p.summary
	return own, err
}

func (p plan) withHeldBuilds(config cachetypes.CacheConfig) (cachetypes.CacheConfig, error) {
	contents, err := sharedcache.Parse(config)
	own := contents.LatestOf("")
	if p.leftOut[summaryPart] == nil {
		own.Summary, contents.Exports = *p.summary, p.exports
		own.Unstored = slices.Clone(p.unstored)
		for _, m := range p.mounts {
			if isRefusal(p.lossOf(m)) {
				own.Unstored = append(own.Unstored, m.ran...)
			}
		}
		slices.Sort(own.Unstored)
	}
	contents.Builds = []sharedcache.Build{own.WithStepList(own.StepList())}
	// A blob that the build has failed to send may still be there for the others.
	isMissing := func(blob digest.Digest) bool { return errors.Is(p.lost[blob], errGone) || p.held[blob].Digest == "" }
	for _, b := range p.builds {
		if p.leftOut[stepListPart] != nil {
			b.Build = b.WithStepList("")
		}
		if p.leftOut[b.part] == nil && !slices.ContainsFunc(b.blobs, isMissing) {
			contents.Builds = append(contents.Builds, b.Build)
		}
	}
	return contents.Config(), err
}

// ownListing lacks the other builds. BuildKit's own code merges and sorts the records, as it does for stock.
func (p plan) ownListing(ctx context.Context) (backend.Listing, error) {
	records, err := p.withMountRecords()
	if err != nil {
		return backend.Listing{}, err
	}
	chains, added := v1.NewCacheChains(), make([]solver.CacheExporterRecord, len(records))
	for i, r := range records {
		if p.leftOut[r.part] != nil || r.isDropped {
			continue
		}
		deps := make([][]solver.CacheLink, len(r.inputs))
		for j, links := range r.inputs {
			for _, l := range links {
				deps[j] = append(deps[j], solver.CacheLink{Src: added[l.record], Selector: l.selector})
			}
		}
		isLost := func(result solver.CacheExportResult) bool { return p.lossIn(result) != nil }
		added[i], _, err = chains.Add(r.key, deps, slices.DeleteFunc(slices.Clone(r.results), isLost))
		if err != nil {
			return backend.Listing{}, err
		}
	}
	config, blobs, err := chains.Marshal(ctx)
	if err != nil {
		return backend.Listing{}, err
	}
	return backend.Listing{Config: *config, Blobs: blobs, IsChunked: p.isChunked}, nil
}

func (p plan) withMountRecords() ([]record, error) {
	kept := slices.DeleteFunc(slices.Clone(p.mounts), func(m mount) bool { return p.lossOf(m) != nil })
	if len(kept) == 0 {
		return p.records, nil
	}
	table, err := p.tableOf(kept)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", backend.ErrTooLarge, err)
	}
	all := append(slices.Clone(p.records), table)
	for _, m := range kept {
		all = append(all, m.records...)
	}
	return all, nil
}

func (p plan) annotated(desc ocispec.Descriptor) ocispec.Descriptor {
	if !p.isChunked {
		return desc
	} else if annotations, ok := p.annotations[desc.Digest]; ok {
		desc.Annotations = annotations
	}
	desc.Annotations = maps.Clone(desc.Annotations)
	delete(desc.Annotations, chunked.ProfileAnnotation)
	if p.leftOut[indexesPart] != nil && chunked.Is(desc) {
		return chunked.Announce(desc, nil)
	} else if profile := p.profiles[desc.Digest]; profile != "" && p.leftOut[profilesPart] == nil {
		desc.Annotations[chunked.ProfileAnnotation] = profile
	}
	return desc
}
