package compat_test

import (
	"testing"

	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
)

func TestAssumeRecordsWithACommonLinkForEachInputAreOne(t *testing.T) {
	var ours compat.EqualKeys
	stock, records := v1.NewCacheChains(), map[int]solver.CacheExporterRecord{}
	add := func(key string, inputs ...[]compat.KeyLink) int {
		deps := make([][]solver.CacheLink, len(inputs))
		for i, links := range inputs {
			for _, l := range links {
				deps[i] = append(deps[i], solver.CacheLink{Src: records[l.From], Selector: l.Selector})
			}
		}
		added, _, err := stock.Add(digest.FromString(key), deps, nil)
		require.NoError(t, err)
		number := ours.Add(digest.FromString(key), inputs)
		for other, record := range records {
			require.Equal(t, record == added, other == number)
		}
		records[number] = added
		return number
	}
	type links = []compat.KeyLink
	a, b, c := compat.KeyLink{From: add("a")}, compat.KeyLink{From: add("b")}, compat.KeyLink{From: add("c")}
	require.Equal(t, a.From, add("a"))
	step := add("step", links{a}, links{b})
	require.Equal(t, step, add("step", links{a}, links{b, c}))
	require.Equal(t, step, add("step", links{a}, links{c}))
	require.NotEqual(t, step, add("step", links{b}, links{c}))
	require.NotEqual(t, step, add("step", links{a}, links{{From: b.From, Selector: "/"}}))
	require.NotEqual(t, step, add("other", links{a}, links{b}))
}
