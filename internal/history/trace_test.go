package history

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestATraceThatCannotBeScrubbedIsRefused(t *testing.T) {
	for trace, want := range map[string]string{
		`token=secret`:  "no run of spans",
		`{"Name": "cut`: "no run of spans",
		`{"Attributes": [{"Key": "k", "Value": {"Type": "STRING", "Value": ["token=secret"]}}]}`: `attribute "k"`,
		`{"Name": "` + strings.Repeat("x", maxSpanSize) + `"}`:                                   "larger than 16 MiB",
	} {
		require.ErrorContains(t, scrubTrace(io.Discard, strings.NewReader(trace)), want)
	}
}

func TestOnlySpansAreLimitedInSize(t *testing.T) {
	var scrubbed strings.Builder
	span := `{"Name": "` + strings.Repeat("x", maxSpanSize/2) + `"}`
	require.NoError(t, scrubTrace(&scrubbed, strings.NewReader(strings.Repeat(span, 3))))
	require.Equal(t, 3, strings.Count(scrubbed.String(), `"StartTime"`))
}

func TestCacheImportsThatCannotBeCutDownAreDropped(t *testing.T) {
	stored := &record{FrontendAttrs: map[string]string{"cache-imports": "token=secret", "target": "app"}}
	scrubRecord(stored)
	require.Equal(t, map[string]string{"cache-imports": "", "target": "app"}, stored.GetFrontendAttrs())
}

func FuzzScrubTrace(f *testing.F) {
	f.Add(`{"Name":"a","Status":{"Code":1},"Attributes":[{"Key":"k","Value":{"Type":"STRING","Value":"token=secret"}}]}` +
		`{"Attributes":[{"Key":"l","Value":{"Type":"STRINGSLICE","Value":["a","access_key_id=secret"]}}]}`)
	f.Fuzz(func(t *testing.T, trace string) {
		var once, twice strings.Builder
		if scrubTrace(&once, strings.NewReader(trace)) != nil {
			return
		}
		require.NoError(t, scrubTrace(&twice, strings.NewReader(once.String())))
		require.Equal(t, once.String(), twice.String(), "something was left to remove")
	})
}
