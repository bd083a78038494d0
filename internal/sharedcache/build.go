package sharedcache

import (
	"cmp"
	"encoding/json"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/steplist"
)

// Job is what the client asked for, without the values that change from one commit to the next.
type Job struct {
	ID steplist.Hash `json:"job,omitempty"`
	// Name has the Dockerfile's name, the target and the platforms.
	Name string `json:"name,omitempty"`
	// Project stands for the context's directory, or else for the images' names with their tags. It can be empty.
	Project steplist.Hash `json:"project,omitempty"`
}

// Summary describes one build. Its JSON is part of the format.
type Summary struct {
	Job
	// Used is when the build began.
	Used      time.Time `json:"used,omitzero"`
	HasFailed bool      `json:"failed,omitempty"`
	// Steps stands for the keys of all steps, and Files has a hash for each set of files that a step takes.
	Steps steplist.Hash   `json:"steps,omitempty"`
	Files []steplist.Hash `json:"files,omitempty"`
	// Repeated has those of Files that an earlier build of the job had too.
	Repeated []steplist.Hash `json:"repeated,omitempty"`
	// Replaced has the starts of the Files of the last few builds that this one has replaced, directly or not.
	Replaced []steplist.Hash `json:"replaced,omitempty"`
	// List is the hash of the build's encoded step list.
	List steplist.Hash `json:"list,omitempty"`
	// Unstored has the marks of the steps whose cache mounts could not be stored although they ran.
	Unstored []steplist.Hash `json:"unstored,omitempty"`
}

// Encode returns the text for [ParseSummary].
func (s Summary) Encode() string {
	text, _ := json.Marshal(s) // only a time past the year 9999 can fail, and ParseSummary returns none
	return string(text)
}

// ParseSummary returns the zero value for any other text. A time in the future becomes the present.
func ParseSummary(text string) (s Summary) {
	const maxSize = 64 << 10
	if len(text) > maxSize || json.Unmarshal([]byte(text), &s) != nil {
		return Summary{}
	} else if now := time.Now().UTC(); s.Used.After(now) {
		s.Used = now
	}
	return s
}

// Build is one build's share of a cache.
type Build struct {
	Summary
	tops []*record // those that are no other record's input
}

func buildOf(r *record) Build {
	b := Build{Summary: ParseSummary(r.inputs[0][0].selector)}
	for _, l := range r.inputs[1] {
		b.tops = append(b.tops, l.from)
	}
	return b
}

func (b Build) sortedTops() []*record {
	return slices.SortedFunc(slices.Values(b.tops), func(a, b *record) int { return cmp.Compare(a.id, b.id) })
}

// HasSameRecords reports whether two builds differ at most in their summaries.
func (b Build) HasSameRecords(other Build) bool {
	return slices.EqualFunc(b.sortedTops(), other.sortedTops(), func(a, b *record) bool { return a.id == b.id })
}

func (b Build) records() []*record {
	all, seen := slices.Clone(b.tops), map[*record]bool{}
	for i := 0; i < len(all); i++ {
		for _, l := range slices.Concat(all[i].inputs...) {
			if !seen[l.from] {
				seen[l.from], all = true, append(all, l.from)
			}
		}
	}
	return all
}

// Layers returns the blob of each of the build's layers, by its position in the config that was parsed.
func (b Build) Layers() map[int]digest.Digest {
	blobs := map[int]digest.Digest{}
	for _, r := range b.records() {
		for _, made := range r.results {
			for l := made.top; l != nil && blobs[l.position] == ""; l = l.below {
				blobs[l.position] = l.blob
			}
		}
	}
	return blobs
}

// run is one execution of a step. A hit keeps its time, whatever becomes of its blobs.
type run struct {
	step digest.Digest
	time int64
}

func (b Build) runs() map[run]bool {
	all := map[run]bool{}
	for _, r := range b.records() {
		for _, made := range r.results {
			if len(r.inputs) > 0 {
				all[run{r.digest, made.created.UnixNano()}] = true
			}
		}
	}
	return all
}

func isStepList(r *record) bool { return r.digest == steplist.RecordDigest && len(r.inputs) == 1 }

// StepList returns the build's encoded step list, or "".
func (b Build) StepList() string {
	if i := slices.IndexFunc(b.tops, isStepList); i >= 0 {
		return b.tops[i].inputs[0][0].selector
	}
	return ""
}

// WithStepList returns the build with another text for the list that it has. An empty text removes the list.
func (b Build) WithStepList(text string) Build {
	i := slices.IndexFunc(b.tops, isStepList)
	if i < 0 {
		return b
	}
	anchor := b.tops[i].inputs[0][0].from
	b.tops, b.List = slices.Delete(slices.Clone(b.tops), i, i+1), ""
	if text != "" {
		b.tops, b.List = append(b.tops, newRecord(steplist.RecordDigest, [][]link{{{anchor, text}}}, nil)), steplist.HashOf(text)
	}
	return b
}

// IsLastOfJob reports whether no earlier entry of a list is of the same job as the one at a position. The list has the most
// recently used build first.
func IsLastOfJob(all []Build, position int) bool {
	return !slices.ContainsFunc(all[:position], func(newer Build) bool { return newer.ID == all[position].ID })
}

// LatestOf returns a job's most recently used build. If there is none, it returns that of any job.
func (c Contents) LatestOf(job steplist.Hash) Build {
	if len(c.Builds) == 0 {
		return Build{}
	}
	return c.Builds[max(0, slices.IndexFunc(c.Builds, func(b Build) bool { return b.ID == job }))]
}
