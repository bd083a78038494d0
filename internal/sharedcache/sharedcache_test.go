package sharedcache

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/steplist"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// team exports builds to one cache. A step is a hit if the cache has it on the same steps.
type team struct {
	*testing.T
	contents Contents
	now      time.Time
}

func newTeam(t *testing.T) *team {
	return &team{T: t, now: time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC)}
}

// build returns a chain of steps. "copy=a" copies the files a. A step's blob is the digest of its text and its time.
func (m *team) build(job string, steps ...string) Build {
	m.now = m.now.Add(time.Minute)
	b := Build{Summary: Summary{Job: Job{ID: steplist.Hash(job), Name: strings.Join(steps, " ")}, Used: m.now}}
	top, made := newRecord(digest.FromString("base"), nil, nil), result{}
	var keys []string
	for i, step := range steps {
		key, files, _ := strings.Cut(step, "=")
		if keys = append(keys, key); files != "" {
			b.Files = append(b.Files, steplist.Hash(files))
		}
		id := digest.FromString(strings.Join(steps[:i+1], " "))
		blob := digest.FromString(fmt.Sprint(step, m.now))
		made = result{&layer{id: blob, blob: blob, below: made.top}, m.now}
		for _, old := range m.contents.Builds {
			if at := slices.IndexFunc(old.records(), func(r *record) bool { return r.digest == id }); at >= 0 {
				made = old.records()[at].results[0]
			}
		}
		top = newRecord(id, [][]link{{{from: top}}}, []result{made})
	}
	b.tops, b.Steps = []*record{top}, steplist.HashOf(keys...)
	return b
}

func (m *team) export(b Build) {
	kept, _ := b.Succeed(m.contents.Builds, func(old Summary) bool { return strings.Contains(old.Name, "beside") })
	m.contents.Builds = append([]Build{b}, kept...)
	var err error
	m.contents, err = Parse(m.contents.Config())
	require.NoError(m, err)
}

func (m *team) names() (names []string) {
	for _, b := range m.contents.Builds {
		names = append(names, b.Name)
	}
	return names
}

func TestWhichBuildsStay(t *testing.T) {
	for name, c := range map[string]struct {
		hasProject   bool
		builds, want []string // a build that starts with "!" fails
	}{
		"an edit":               {false, []string{"a=1 b=2", "a=1 b=3"}, []string{"a=1 b=3"}},
		"the same again":        {false, []string{"a=1 b", "a=1 b"}, []string{"a=1 b"}},
		"one more step":         {false, []string{"a=1", "a=1 b"}, []string{"a=1 b"}},
		"another argument":      {true, []string{"a=1 b", "a=1 c"}, []string{"a=1 c", "a=1 b"}},
		"another context":       {false, []string{"a=1 b=2", "a=3 b=4"}, []string{"a=3 b=4", "a=1 b=2"}},
		"a common script":       {false, []string{"s=0 a=1 b=2", "s=0 a=3 b=4"}, []string{"s=0 a=3 b=4", "s=0 a=1 b=2"}},
		"one COPY":              {false, []string{"a=1", "a=2"}, []string{"a=2", "a=1"}},
		"at the same time":      {true, []string{"a=1 b=beside", "a=1 b=3"}, []string{"a=1 b=3", "a=1 b=beside"}},
		"a new lock file":       {true, []string{"a=1 b=2", "a=3 b=4"}, []string{"a=3 b=4"}},
		"a branch's lock file":  {true, []string{"a=1 b=2", "a=1 b=3", "a=4 b=5"}, []string{"a=4 b=5", "a=1 b=3"}},
		"two branches in turn":  {true, []string{"a=1 b=2", "a=3 b=4", "a=1 b=5", "a=3 b=6"}, []string{"a=3 b=6", "a=1 b=5"}},
		"a failure":             {false, []string{"a=1 b=2", "!a=1 b=3"}, []string{"a=1 b=3", "a=1 b=2"}},
		"two failures":          {false, []string{"a=1 b=2", "!a=1 b=3", "!a=1 b=4"}, []string{"a=1 b=4", "a=1 b=2"}},
		"a failure and its fix": {false, []string{"a=1 b=2", "!a=1 b=3", "a=1 b=4"}, []string{"a=1 b=4"}},
	} {
		t.Run(name, func(t *testing.T) {
			m := newTeam(t)
			for _, text := range c.builds {
				steps, hasFailed := strings.CutPrefix(text, "!")
				b := m.build("job", strings.Fields(steps)...)
				if b.HasFailed = hasFailed; c.hasProject {
					b.Project = "project"
				}
				m.export(b)
			}
			require.Equal(t, c.want, m.names())
		})
	}
}

func TestAFrequentJobOfAMatrixDoesNotCrowdOutARareOne(t *testing.T) {
	m := newTeam(t)
	m.export(m.build("other job", "common", "frequent", "version"))
	m.export(m.build("job", "common", "rare", "version"))
	for commit := range 3 * MaxBuildsOfJob {
		m.export(m.build("job", "common", "frequent", fmt.Sprint("version", commit)))
	}
	require.Len(t, m.contents.Builds, MaxBuildsOfJob+1)
	require.Subset(t, m.names(), []string{"common rare version", "common frequent version"})
}

func TestAStepThatTwoBuildsRanHasOneResult(t *testing.T) {
	m := newTeam(t)
	first, second := m.build("first", "common", "a"), m.build("second", "common", "b")
	m.export(second)
	first.Used = m.now.Add(time.Minute) // as after a hit on the older result
	m.export(first)
	for _, listed := range m.contents.Config().Records {
		if listed.Digest == digest.FromString("common") {
			require.Equal(t, second.Used, listed.Results[0].CreatedAt)
		}
	}
	require.Len(t, m.contents.Builds[0].Layers(), 3, "its own step is still on its own layer")
}

// The fixture must never change, because existing caches contain it.
func TestVersion1(t *testing.T) {
	text, err := os.ReadFile("testdata/v1.json")
	require.NoError(t, err)
	var config cachetypes.CacheConfig
	require.NoError(t, json.Unmarshal(text, &config))
	contents, err := Parse(config)
	require.NoError(t, err)
	require.Len(t, contents.Builds, 2)
	require.Equal(t, Summary{
		Job: Job{"second", "a=1 c=3", "p"}, Used: time.Date(2027, 1, 2, 3, 6, 5, 0, time.UTC), HasFailed: true,
		Steps: steplist.HashOf("a", "c"), Files: []steplist.Hash{"1", "3"}, Repeated: []steplist.Hash{"1"}, Replaced: []steplist.Hash{"0"},
		List: steplist.HashOf("list"), Unstored: []steplist.Hash{"mark"},
	}, contents.Builds[0].Summary)
	require.Equal(t, "list", contents.Builds[0].StepList())
	require.Len(t, contents.LatestOf("first").Layers(), 2)
	require.Equal(t, map[digest.Digest]digest.Digest{compat.RootRecordDigest(storedmount.TableKey): digest.FromString("table")}, contents.Mounts)
	require.Equal(t, []steplist.Hash{"y", "x"}, contents.Exports)
	written, err := json.Marshal(contents.Config())
	require.NoError(t, err)
	require.JSONEq(t, string(text), string(written))
}

func TestABrokenConfigIsRefused(t *testing.T) {
	for _, text := range []string{
		`{"records":[{"inputs":[[{"link":0}]]}]}`, `{"records":[{"inputs":[[{"link":-1}]]}]}`, `{"records":[{"inputs":[[]]}]}`,
		`{"records":[{"layers":[{"layer":1}]}],"layers":[{"parent":-1}]}`, `{"records":[{"layers":[{"layer":0}]}],"layers":[{"parent":0}]}`,
	} {
		var config cachetypes.CacheConfig
		require.NoError(t, json.Unmarshal([]byte(text), &config))
		_, err := Parse(config)
		require.ErrorIs(t, err, errBroken, text)
	}
}

func TestABuildFromTheFutureAgesFromNow(t *testing.T) {
	require.False(t, ParseSummary(`{"used":"9999-01-01T00:00:00Z"}`).Used.After(time.Now()))
}
