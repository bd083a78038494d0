package cachemounts

import (
	"strings"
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

func TestAnExclusionFailsClosed(t *testing.T) {
	type mount struct{ id, target string }
	for list, matches := range map[string]map[mount]bool{
		"login": {
			{"/login", "/l"}: true, {"org/repo/login", "/l"}: true, {"https://host/org//login", "/l"}: true, {"//login", "/l"}: true,
			{"/login2", "/l"}: false, {"//root/login", "/root/login"}: false, {"/other", ""}: false,
		},
		"/root/.m2/": {
			{"/maven", "/root/.m2"}: true, {"/maven", "/root/.m2/repository"}: true, {"a/b//root/.m2", ""}: true, {"/maven", ""}: true,
			{"/maven", "/root/.m2x"}: false, {"//go/pkg/mod", ""}: false,
		},
		`["NPM" '~/.aws']`: {{"/npm", "/n"}: true, {"/x", "/home/user/.aws"}: true, {"/x", "/aws"}: false},
		"my cache":         {{"/my cache", "/c"}: true},
		" ;":               {{"/x", ""}: false},
	} {
		for m, want := range matches {
			require.Equal(t, want, parseExclusion(list).match(m.id, strings.Fields(m.target)), "%q on %q", list, m)
		}
	}
}
