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
