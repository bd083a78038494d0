package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWhatWeSkipOrNeverFinishIsADifference(t *testing.T) {
	read := func(events ...string) results {
		var lines strings.Builder
		for _, event := range events {
			action, test, _ := strings.Cut(event, " ")
			lines.WriteString(`{"Action":"` + action + `","Test":"E/` + test + `/worker=oci"}` + "\n")
		}
		r, err := readEvents("s", strings.NewReader(lines.String()), &strings.Builder{})
		require.NoError(t, err)
		return r
	}
	stock := read("pass Both", "pass Failed", "pass Missing", "pass Skipped", "pass Unfinished", "fail Neither")
	ours := read("run Both", "pass Both", "output Both", "fail Failed", "skip Skipped", "run Unfinished", "fail Neither")
	var functions []string
	for _, test := range stock.passedButNotIn(ours) {
		functions = append(functions, test.function())
	}
	require.Equal(t, []string{"Failed", "Missing", "Skipped", "Unfinished"}, functions)
}

func TestRerunsTellFlakesFromDifferences(t *testing.T) {
	// failures lists the attempts in which each test fails.
	failures := map[daemon]map[testName]string{
		lazylayerd:     {"always": "123", "again once": "3", "stock too": "123"},
		stockBuildkitd: {"stock too": "2"},
	}
	differing, flaky, err := rerunDifferences([]testName{"always", "again once", "never again", "stock too"}, func(d daemon, tests []testName, attempt int) (results, error) {
		r := results{}
		for _, test := range tests {
			if r[test] = passed; strings.ContainsRune(failures[d][test], rune('0'+attempt)) {
				r[test] = failed
			}
		}
		return r, nil
	})
	require.NoError(t, err)
	require.Equal(t, []testName{"always", "again once"}, differing)
	require.Equal(t, []testName{"never again", "stock too"}, flaky)
}

func TestARunThatProvesNothingFails(t *testing.T) {
	require.ErrorContains(t, checkEnoughPassed(results{"one": passed}, true), "too little")
	require.ErrorContains(t, checkEnoughPassed(results{"one": skipped}, false), "too little")

	dir := t.TempDir()
	check := func(line string) error {
		require.NoError(t, os.WriteFile(dir+"/summaries", []byte(strings.Repeat(line+"\n", leastMountedBuilds)), 0o600))
		return checkLaziness(dir+"/summaries", true)
	}
	require.NoError(t, check(`{"lazy":true,"ways":{"streamed":1}}`))
	require.ErrorContains(t, check(`{"lazy":true,"ways":{"extracted":1}}`), "too few builds")
	require.ErrorContains(t, check(`{"lazy":false,"fallbacks":["no FUSE"]}`), "no FUSE")

	saved := filepath.Join(dir, "stock.json")
	require.NoError(t, saveResults(saved, "old", results{"one": passed}))
	_, err := loadResults(saved, "new")
	require.ErrorContains(t, err, "cannot be reused")
}
