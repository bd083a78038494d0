package exporter

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/compat"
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
	// isUnchanged is set if the cache's last export was the same build, a short time ago. The summary then keeps that time.
	isUnchanged bool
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
	// replacedBy names the mount that takes this one's place, if that is written.
	replacedBy part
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

// partsOfBlobs returns the part that each blob is written for. It lacks the config and the table of mounts, which depend on
// the whole plan.
func (p plan) partsOfBlobs() map[digest.Digest]part {
	all, parts := slices.Clone(p.records), map[digest.Digest]part{}
	for _, m := range p.mounts {
		all = append(all, m.records...)
	}
	for _, r := range all {
		for _, result := range r.results {
			for _, desc := range result.Result.Descriptors {
				if _, ok := parts[desc.Digest]; !ok || r.part == required {
					parts[desc.Digest] = r.part
				}
			}
		}
	}
	return parts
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
