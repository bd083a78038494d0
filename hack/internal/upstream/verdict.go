package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
)

const (
	reruns = 3
	// A full run that does not reach these numbers has not tested what it was meant to.
	leastPasses        = 800
	leastMountedBuilds = 300
)

func checkEnoughPassed(stock results, isFullRun bool) error {
	least := 1
	if isFullRun {
		least = leastPasses
	}
	if n := stock.count(passed); n < least {
		return fmt.Errorf("%d tests passed on stock, and at least %d should: there is too little to compare", n, least)
	}
	return nil
}

// checkLaziness checks, from our daemons' summaries, that layers were really mounted. A daemon that only extracts
// layers would behave like stock, and pass without testing anything.
func checkLaziness(summaryFile string, isFullRun bool) error {
	lines, err := os.ReadFile(summaryFile)
	if err != nil {
		return fmt.Errorf("lazylayerd never started: %w", err)
	}
	var builds, mountedBuilds int
	for line := range bytes.Lines(lines) {
		var summary struct {
			Lazy      bool
			Ways      map[string]int
			Fallbacks []string
		}
		if err := json.Unmarshal(line, &summary); err != nil {
			return fmt.Errorf("%s: %w", summaryFile, err)
		}
		if !summary.Lazy {
			return fmt.Errorf("lazylayerd was not lazy: %v", summary.Fallbacks)
		}
		if builds++; summary.Ways["lazy"]+summary.Ways["streamed"] > 0 {
			mountedBuilds++
		}
	}
	fmt.Printf("%d of lazylayerd's %d builds used layers on FUSE.\n", mountedBuilds, builds)
	if isFullRun && mountedBuilds < leastMountedBuilds {
		return errors.New("too few builds used layers on FUSE for the tests to mean much")
	}
	return nil
}

// rerunDifferences reruns the tests that only stock passed, to separate real differences from flaky tests. A test is
// flaky if stock fails it in a rerun, or if we pass it in every rerun. So a test that stock always passes, and that
// we fail a second time, counts as a difference even if we sometimes pass it.
func rerunDifferences(tests []testName, rerun func(daemon, []testName, int) (results, error)) (differing, flaky []testName, err error) {
	if len(tests) == 0 {
		return nil, nil, nil
	}
	failedAgain := map[testName]bool{}
	for attempt := 1; attempt <= reruns; attempt++ {
		undecided := slices.DeleteFunc(slices.Clone(tests), func(test testName) bool { return failedAgain[test] })
		if len(undecided) == 0 {
			break
		}
		ours, err := rerun(lazylayerd, undecided, attempt)
		if err != nil {
			return nil, nil, err
		}
		for _, test := range undecided {
			failedAgain[test] = ours[test] != passed
		}
	}
	differing = slices.DeleteFunc(slices.Clone(tests), func(test testName) bool { return !failedAgain[test] })
	for attempt := 1; attempt <= reruns && len(differing) > 0; attempt++ {
		stock, err := rerun(stockBuildkitd, differing, attempt)
		if err != nil {
			return nil, nil, err
		}
		differing = slices.DeleteFunc(differing, func(test testName) bool { return stock[test] != passed })
	}
	return differing, slices.DeleteFunc(slices.Clone(tests), func(test testName) bool { return slices.Contains(differing, test) }), nil
}
