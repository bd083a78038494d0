package sharedcache

import (
	"maps"
	"slices"
	"strings"
	"time"

	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// writer adds each record and layer once, after those that it refers to.
type writer struct {
	config  cachetypes.CacheConfig
	records map[digest.Digest]int
	layers  map[digest.Digest]int

	keys    compat.EqualKeys
	numbers map[*record]int
	chosen  map[int]result // by number
	began   time.Time      // when the first build did
}

// number chooses the latest result of a step that several builds have run. All of them get that one, as in an export of
// stock's, because BuildKit's importer leaks a reference for a record that has two.
func (w *writer) number(r *record) int {
	if number, ok := w.numbers[r]; ok {
		return number
	}
	inputs := make([][]compat.KeyLink, len(r.inputs))
	for i, links := range r.inputs {
		for _, l := range links {
			inputs[i] = append(inputs[i], compat.KeyLink{From: w.number(l.from), Selector: l.selector})
		}
	}
	number := w.keys.Add(r.digest, inputs)
	for _, made := range r.results {
		// What the first build has just made wins over any other clock, because the other result may be of no use.
		if best, ok := w.chosen[number]; !ok || made.created.After(best.created) && best.created.Before(w.began) {
			w.chosen[number] = made
		}
	}
	w.numbers[r] = number
	return number
}

func (w *writer) addLayer(l *layer) int {
	if l == nil {
		return -1
	} else if position, ok := w.layers[l.id]; ok {
		return position
	}
	listed := cachetypes.CacheLayer{Blob: l.blob, ParentIndex: w.addLayer(l.below)}
	w.layers[l.id], w.config.Layers = len(w.config.Layers), append(w.config.Layers, listed)
	return w.layers[l.id]
}

func (w *writer) add(r *record) int {
	if position, ok := w.records[r.id]; ok {
		return position
	}
	listed := cachetypes.CacheRecord{Digest: r.digest, Inputs: make([][]cachetypes.CacheInput, len(r.inputs))}
	for i, links := range r.inputs {
		for _, l := range links {
			listed.Inputs[i] = append(listed.Inputs[i], cachetypes.CacheInput{Selector: l.selector, LinkIndex: w.add(l.from)})
		}
	}
	if len(r.results) > 0 {
		made := w.chosen[w.number(r)]
		listed.Results = []cachetypes.CacheResult{{LayerIndex: w.addLayer(made.top), CreatedAt: made.created}}
	}
	w.records[r.id], w.config.Records = len(w.config.Records), append(w.config.Records, listed)
	return w.records[r.id]
}

// Config is the reverse of Parse.
func (c Contents) Config() cachetypes.CacheConfig {
	w := writer{records: map[digest.Digest]int{}, layers: map[digest.Digest]int{}, numbers: map[*record]int{}, chosen: map[int]result{}}
	for i, b := range c.Builds {
		if i == 0 {
			w.began = b.Used
		}
		for _, top := range b.sortedTops() {
			w.number(top)
		}
	}
	anchor := newRecord(compat.RootRecordDigest(AnchorKey), nil, nil)
	for _, b := range c.Builds {
		var tops []link
		for _, top := range b.sortedTops() {
			tops = append(tops, link{from: top})
			w.add(top)
		}
		if !b.Used.IsZero() && len(tops) > 0 {
			w.add(newRecord(buildRecord, [][]link{{{anchor, b.Encode()}}, tops}, nil))
		}
	}
	for _, key := range slices.Sorted(maps.Keys(c.Mounts)) {
		blob := &layer{id: digest.FromString(c.Mounts[key].String()), blob: c.Mounts[key]}
		w.add(newRecord(key, nil, []result{{top: blob}}))
	}
	var ids []string
	for _, id := range c.Exports {
		ids = append(ids, string(id))
	}
	if len(ids) > 0 {
		w.add(newRecord(exportsRecord, [][]link{{{anchor, strings.Join(ids, " ")}}}, nil))
	}
	return w.config
}
