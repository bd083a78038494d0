package exporter

// This file bounds what a cache keeps from other builds.

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// maxListBytes limits the step lists of other builds, because every import downloads them.
const maxListBytes = 128 << 10

// earlier is another build or its mount, for the limits on age and size.
type earlier struct {
	part  part
	used  time.Time
	blobs []digest.Digest
}

// withFewerLists drops the step lists that do not fit. Each job's last build gets its room first.
func withFewerLists(all []sharedcache.Build) []sharedcache.Build {
	all, room := slices.Clone(all), maxListBytes
	for _, takesLast := range []bool{true, false} {
		for i, build := range all {
			if sharedcache.IsLastOfJob(all, i) != takesLast {
				continue
			} else if list := build.StepList(); len(list) > room {
				all[i] = build.WithStepList("")
			} else if build.ID == "" { // a list of version 1 has its instructions' text
				all[i] = build.WithStepList(steplist.Reencode(list))
			}
			room -= len(all[i].StepList())
		}
	}
	return all
}

// applyLimits drops what is too old or past the size, and lists the rest among the parts that a refusal can cost.
func (e *export) applyLimits(m *merging, blobs map[digest.Digest]ocispec.Descriptor) {
	var all []earlier
	isSuperseded, jobs := map[part]bool{}, map[steplist.Hash]bool{m.summary.ID: true}
	for _, b := range m.builds {
		all = append(all, earlier{b.part, b.Used, b.blobs})
		isSuperseded[b.part], jobs[b.ID] = jobs[b.ID], true
	}
	for _, mount := range m.plan.mounts {
		if stored := m.mounts.Mounts[mount.number]; stored.IsHeld {
			added := earlier{part: mount.part, used: stored.LastUse()}
			for _, blob := range stored.Blobs() {
				added.blobs = append(added.blobs, blob.Digest)
			}
			all = append(all, added)
		}
	}
	slices.SortStableFunc(all, func(a, b earlier) int { return b.used.Compare(a.used) })
	var size int64
	var superseded, others []part
	counted := maps.Clone(m.own)
	for _, own := range counted {
		size += own
	}
	for i, item := range all {
		for _, blob := range item.blobs {
			if _, isCounted := counted[blob]; !isCounted {
				counted[blob], size = 0, size+max(blobs[blob].Size, 0)
			}
		}
		switch cause := e.excessOf(item, size, i); {
		case e.hasFailed:
		case cause != nil:
			m.plan = m.without(item.part, cause)
		case isSuperseded[item.part]:
			superseded = slices.Insert(superseded, 0, item.part)
		default:
			others = slices.Insert(others, 0, item.part)
		}
	}
	if !e.hasFailed { // a failed build may leave out only its own mounts
		m.optional = slices.Concat(superseded, []part{profilesPart, stepListPart}, others,
			[]part{originalsPart, indexesPart, compressionsPart, summaryPart}, m.optional)
	}
}

// overLimit is why something is dropped in the normal course of things.
type overLimit string

func (e overLimit) Error() string { return string(e) }

func (e *export) excessOf(item earlier, size int64, position int) error {
	switch {
	case time.Since(item.used) > e.sharing.maxAge:
		return overLimit("no build has used it within max-age=" + e.sharing.ageText)
	case size > e.sharing.maxSize:
		return overLimit("what was used more recently leaves no room for it within max-size=" + e.sharing.sizeText)
	case position >= sharedcache.MaxBuilds-1:
		return overLimit(fmt.Sprintf("a cache keeps only the %d builds and mounts that were used most recently", sharedcache.MaxBuilds))
	default:
		return nil
	}
}
