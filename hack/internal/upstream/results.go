package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
)

// testName is SUITE/ENTRY/FUNCTION/worker=NAME, and then the test's variants and subtests.
type testName string

func (n testName) suite() string    { return strings.Split(string(n), "/")[0] }
func (n testName) function() string { return strings.Split(string(n), "/")[2] }

// outcome is one of test2json's actions.
type outcome string

const (
	passed  outcome = "pass"
	failed  outcome = "fail"
	skipped outcome = "skip"
	// unfinished is a test that started, and was cut off by a panic or the time limit.
	unfinished outcome = "run"
)

type results map[testName]outcome

// readEvents takes test2json's output, and copies what the tests print to log.
func readEvents(suite string, events io.Reader, log io.Writer) (results, error) {
	r := results{}
	for decoder := json.NewDecoder(events); ; {
		var event struct {
			Action       outcome
			Test, Output string
		}
		err := decoder.Decode(&event)
		if errors.Is(err, io.EOF) {
			return r, nil
		}
		if err == nil {
			_, err = io.WriteString(log, event.Output)
		}
		if err != nil {
			_, _ = io.Copy(io.Discard, events) // the tests would block on a full pipe
			return r, err
		}
		if strings.Contains(event.Test, "/worker=") && slices.Contains([]outcome{passed, failed, skipped, unfinished}, event.Action) {
			r[testName(suite+"/"+event.Test)] = event.Action
		}
	}
}

func (r results) count(wanted outcome) (n int) {
	for _, o := range r {
		if o == wanted {
			n++
		}
	}
	return n
}

func (r results) String() string {
	return fmt.Sprintf("%d passed, %d failed, %d skipped, %d unfinished", r.count(passed), r.count(failed), r.count(skipped), r.count(unfinished))
}

// passedButNotIn lists the tests that passed in r but not in other, including those that other skipped or never
// reached.
func (r results) passedButNotIn(other results) []testName {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r)), func(test testName) bool { return r[test] != passed || other[test] == passed })
}

func (r results) matching(function *regexp.Regexp) results {
	r = maps.Clone(r)
	maps.DeleteFunc(r, func(test testName, _ outcome) bool { return !function.MatchString(test.function()) })
	return r
}

type savedResults struct {
	Fingerprint digest.Digest `json:"fingerprint"`
	Results     results       `json:"results"`
}

func saveResults(path string, fingerprint digest.Digest, r results) error {
	text, err := json.MarshalIndent(savedResults{fingerprint, r}, "", "\t")
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o644)
}

func loadResults(path string, fingerprint digest.Digest) (results, error) {
	var saved savedResults
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &saved)
	}
	if err == nil && saved.Fingerprint != fingerprint {
		err = errors.New("they are of another BuildKit, other images or other tests")
	}
	if err != nil {
		return nil, fmt.Errorf("stock's results in %s cannot be reused: %w", path, err)
	}
	return saved.Results, nil
}
