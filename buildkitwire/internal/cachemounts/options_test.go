package cachemounts

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPatternsMatchIDsAsTheyAreTyped(t *testing.T) {
	for list, matches := range map[string]map[string]bool{
		"npm":                    {"/npm": true, "namespace/npm": true, "npm": true, "/npm2": false, "//root/npm": false},
		"y; /go/pkg/mod/ ;\r\nx": {"//go/pkg/mod": true, "namespace//go/pkg/mod": true, "/x": true, "//go/pkg": false},
		"a,*secret*":             {"/a": true, "//run/secrets/\nx": true, "/b": false},
		"a.b[":                   {"/a.b[": true, "/axb[": false},
		";":                      {"/": false, "": false},
		defaultTrim:              {"//root/.cache/go-build": true, "//root/.npm": true, "//ccache": true, "//go/pkg/mod": false, "//root/.cache": false, "//var/lib/apt": false},
	} {
		for id, want := range matches {
			require.Equal(t, want, parsePatterns(list).match(id), "%q on %q", list, id)
		}
	}
}

func TestAnEmptyListOfIncludedMountsIsRefused(t *testing.T) {
	_, err := new(Manager).ParseExport(map[string]string{switchAttribute: "true", includeAttribute: " "})
	require.ErrorContains(t, err, "names no cache mount")
}
