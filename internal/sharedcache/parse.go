// Package sharedcache is the stored form of a cache that holds several builds, and the rules for which of them stay.
// docs/format.md specifies the format.
//
// Each build has the records that it would have exported alone, and equal records are stored once. One more record
// describes the build and links to the others. No step asks for that record, so stock sees an ordinary cache.
//
// A config comes from whoever can push to the cache, so its indexes may be out of range or form a cycle.
package sharedcache

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/steplist"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

var (
	// AnchorKey is the key of the record from which the links with the builds' summaries start.
	AnchorKey = digest.FromString("lazylayer builds v1")
	// UnstoredRecord ends the link with the only summary of a cache that is not zstd:chunked. It has nothing but Unstored.
	UnstoredRecord = digest.FromString("lazylayer builds v1 unstored")
	buildRecord    = digest.FromString("lazylayer builds v1 record")
	exportsRecord  = digest.FromString("lazylayer builds v1 exports")
)

// Snapshot is what a cache's name held when it was read.
type Snapshot struct {
	// Name identifies the cache among all backends.
	Name string
	// Version changes with each write. It is empty if the name holds nothing.
	Version string
	// Manifest is zero if the backend has none.
	Manifest ocispec.Descriptor
	Config   cachetypes.CacheConfig
	Blobs    map[digest.Digest]ocispec.Descriptor
}

// Contents is a cache's config, divided by owner.
type Contents struct {
	// Builds has the most recently used build first.
	Builds []Build
	// Mounts has the blob of each record of the cache mounts, which belong to no single build.
	Mounts map[digest.Digest]digest.Digest
	// Exports has the IDs of the latest exports, the last one first. An export looks here to see whether it has survived.
	Exports []steplist.Hash
}

// record is a cache key with its results. Its ID covers everything below it.
type record struct {
	id      digest.Digest
	digest  digest.Digest
	inputs  [][]link
	results []result
}

type link struct {
	from     *record
	selector string
}

type result struct {
	top     *layer
	created time.Time
}

// layer is a blob on top of a chain. Its ID covers the whole chain.
type layer struct {
	id, blob digest.Digest
	below    *layer
	position int // in the config that it was read from
}

func newRecord(key digest.Digest, inputs [][]link, results []result) *record {
	id := digest.SHA256.Digester()
	fmt.Fprintf(id.Hash(), "%q", key)
	for _, links := range inputs {
		slices.SortFunc(links, func(a, b link) int {
			return cmp.Or(cmp.Compare(a.from.id, b.from.id), strings.Compare(a.selector, b.selector))
		})
		fmt.Fprint(id.Hash(), " input")
		for _, l := range links {
			fmt.Fprintf(id.Hash(), " %s %q", l.from.id, l.selector)
		}
	}
	for _, r := range results {
		fmt.Fprintf(id.Hash(), " result %s %d", r.top.id, r.created.UnixNano())
	}
	return &record{id.Digest(), key, inputs, results}
}

var errBroken = errors.New("its config has a link that leads nowhere, or in a circle")

// parser makes each record and layer once. A nil entry is one that is being made.
type parser struct {
	config  cachetypes.CacheConfig
	records map[int]*record
	layers  map[int]*layer
}

func (p parser) layerAt(position int) (*layer, error) {
	if made, isKnown := p.layers[position]; made != nil {
		return made, nil
	} else if isKnown || position < 0 || position >= len(p.config.Layers) {
		return nil, errBroken
	}
	p.layers[position] = nil
	listed := p.config.Layers[position]
	made := &layer{id: digest.FromString(listed.Blob.String()), blob: listed.Blob, position: position}
	if listed.ParentIndex != -1 {
		below, err := p.layerAt(listed.ParentIndex)
		if err != nil {
			return nil, err
		}
		made.below, made.id = below, digest.FromString(below.id.String()+made.id.String())
	}
	p.layers[position] = made
	return made, nil
}

func (p parser) recordAt(position int) (*record, error) {
	if made, isKnown := p.records[position]; made != nil {
		return made, nil
	} else if isKnown || position < 0 || position >= len(p.config.Records) {
		return nil, errBroken
	}
	p.records[position] = nil
	listed := p.config.Records[position]
	inputs := make([][]link, len(listed.Inputs))
	for i, links := range listed.Inputs {
		if len(links) == 0 {
			return nil, errBroken
		}
		for _, l := range links {
			from, err := p.recordAt(l.LinkIndex)
			if err != nil {
				return nil, err
			}
			inputs[i] = append(inputs[i], link{from, l.Selector})
		}
	}
	var results []result
	for _, r := range listed.Results {
		top, err := p.layerAt(r.LayerIndex)
		if err != nil {
			return nil, err
		}
		results = append(results, result{top, r.CreatedAt})
	}
	p.records[position] = newRecord(listed.Digest, inputs, results)
	return p.records[position], nil
}

// Parse divides a config. The records that no build claims, such as all those that stock or an earlier release wrote,
// become a build without a summary, which comes last.
func Parse(config cachetypes.CacheConfig) (Contents, error) {
	p, isInput := parser{config, map[int]*record{}, map[int]*layer{}}, map[int]bool{}
	for _, listed := range config.Records {
		for _, l := range slices.Concat(listed.Inputs...) {
			isInput[l.LinkIndex] = true
		}
	}
	contents := Contents{Mounts: map[digest.Digest]digest.Digest{}}
	var unclaimed Build
	for position := range config.Records {
		r, err := p.recordAt(position)
		switch {
		case err != nil:
			return Contents{}, err
		case isInput[position]:
		case r.digest == buildRecord && len(r.inputs) == 2 && len(contents.Builds) < MaxBuilds:
			contents.Builds = append(contents.Builds, buildOf(r))
		case r.digest == exportsRecord && len(r.inputs) == 1:
			for id := range strings.FieldsSeq(r.inputs[0][0].selector) {
				contents.Exports = append(contents.Exports, steplist.Hash(id))
			}
		case r.isOfMount():
			contents.Mounts[r.digest] = r.results[0].top.blob
		default:
			unclaimed.tops = append(unclaimed.tops, r)
		}
	}
	if len(unclaimed.tops) > 0 {
		contents.Builds = append(contents.Builds, unclaimed)
	}
	slices.SortStableFunc(contents.Builds, func(a, b Build) int { return b.Used.Compare(a.Used) })
	return contents, nil
}

func (r *record) isOfMount() bool {
	return len(r.inputs) == 0 && len(r.results) == 1 && (r.digest == compat.RootRecordDigest(storedmount.TableKey) ||
		r.digest == compat.RootRecordDigest(storedmount.BlobKey(r.results[0].top.blob)))
}
