package profiles_test

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

var today = time.Unix(1_800_000_000, 0)

const day = 24 * time.Hour

func shell(line string) profiles.Command { return profiles.CommandOf([]string{"/bin/sh", "-c", line}) }

var compile, lint = shell("go build -o /out/app ./cmd/app"), shell("npm run lint")

func expected(t *testing.T, profile string, command profiles.Command, chunks int) []byte {
	t.Helper()
	if profile = profiles.ForStep(profile, command); profile == "" {
		return nil
	}
	waveOf, err := profiles.Decode(profile, chunks)
	require.NoError(t, err)
	return waveOf
}

func TestAStepExpectsOnlyWhatStepsLikeItHaveRead(t *testing.T) {
	profile := profiles.Learn(profiles.Learn("", compile, []byte{1, 2, 0, 0}, today), lint, []byte{0, 1, 0, 3}, today)
	for line, want := range map[string][]byte{
		"go build -o /out/app ./cmd/app":                                  {1, 2, 0, 0},
		"VERSION=1.20.3-5f3a9c1 go build -trimpath -o /out/app ./cmd/app": {1, 2, 0, 0},
		"npm run lint -- --fix":                                           {0, 1, 0, 3},
		"go test ./...":                                                   nil,
		"echo hello":                                                      nil,
	} {
		require.Equal(t, want, expected(t, profile, shell(line), 4), line)
	}
	ofAll, err := profiles.Decode(profile, 4)
	require.NoError(t, err)
	require.Equal(t, []byte{1, 1, 0, 3}, ofAll)
}

func TestAChunkFadesAfterThreeRunsWithoutIt(t *testing.T) {
	profile := profiles.Learn("", compile, []byte{1, 2, 3}, today)
	for range 3 {
		require.Equal(t, []byte{1, 2, 3}, expected(t, profile, compile, 3))
		profile = profiles.Learn(profile, compile, []byte{1, 0, fetch.ReadBefore}, today)
	}
	require.Equal(t, []byte{1, 0, 3}, expected(t, profile, compile, 3))
}

func TestAStepThatReadsNothingStopsFollowingOneLikeIt(t *testing.T) {
	profile, dryRun := profiles.Learn("", compile, []byte{1, 2}, today), shell("go build -n -o /out/app ./cmd/app")
	for run := range 6 {
		require.Equal(t, run < 3, expected(t, profile, dryRun, 2) != nil, "run %d", run)
		profile = profiles.Learn(profile, dryRun, []byte{0, 0}, today)
	}
	require.Equal(t, []byte{1, 2}, expected(t, profile, compile, 2))
	require.Empty(t, profiles.Learn("", dryRun, []byte{0, 0}, today))
}

func TestAWarmedChunkFaresAsTheColdOneBeforeIt(t *testing.T) {
	profile := profiles.Learn("", compile, []byte{1, 1, 2, 2, 0}, today)
	for range 3 {
		profile = profiles.Learn(profile, compile, []byte{1, fetch.Warmed, 0, fetch.Warmed, fetch.Warmed}, today)
	}
	require.Equal(t, []byte{1, 1, 0, 0, 0}, expected(t, profile, compile, 5))
}

func TestProfilesOfTwoBuildsMergeAndTheLaterRunCounts(t *testing.T) {
	older := profiles.Learn(profiles.Learn("", compile, []byte{1, 0, 0}, today), lint, []byte{0, 0, 1}, today)
	newer := profiles.Learn("", compile, []byte{0, 1, 0}, today.Add(day))
	for _, merged := range []string{profiles.Merge(older, newer), profiles.Merge(newer, older)} {
		require.Equal(t, []byte{0, 1, 0}, expected(t, merged, compile, 3))
		require.Equal(t, []byte{0, 0, 1}, expected(t, merged, lint, 3))

		exported := profiles.ForExport(merged, 1000, today.Add(31*day))
		require.NotEmpty(t, expected(t, exported, compile, 3))
		require.Empty(t, expected(t, exported, lint, 3), "its step has not run for over 30 days")
		require.Empty(t, profiles.ForExport(merged, 1000, today.Add(32*day)))
	}
	require.Equal(t, newer, profiles.Merge("v9:damaged", newer))
}

func TestAProfileStaysSmall(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	reads := func() []byte {
		seen := make([]byte, 1000)
		for i := range seen {
			seen[i] = byte(random.IntN(fetch.LastWave))
		}
		return seen
	}
	profile := profiles.Learn("", lint, reads(), today)
	for i := range 100 {
		profile = profiles.Learn(profile, shell("go build -o /out/app ./cmd/app -tags "+strings.Repeat("x", i)), reads(), today.Add(time.Duration(i)*time.Minute))
	}
	require.NotEmpty(t, expected(t, profile, lint, 1000), "a command that changes in every build must not push others out")
	require.Less(t, len(profile), 5*1500)

	exported := profiles.ForExport(profile, 2000, today)
	require.LessOrEqual(t, len(exported), 2000)
	require.NotEmpty(t, expected(t, exported, compile, 1000), "the latest row stays")
	require.Empty(t, profiles.ForExport(profile, 10, today))
}

func TestAProfileOfVersion1IsForAnyStepUntilOneHasRun(t *testing.T) {
	profile := profiles.Encode([]byte{1, 2, 0})
	require.Equal(t, profile, profiles.ForExport(profile, 1000, today))
	require.Equal(t, []byte{1, 2, 0}, expected(t, profile, lint, 3))
	profile = profiles.Learn(profile, compile, []byte{1, 0, 1}, today)
	require.Equal(t, []byte{1, 0, 1}, expected(t, profile, compile, 3))
	require.Empty(t, expected(t, profile, lint, 3))
}

// The text is frozen, which also freezes how words are hashed.
const version2Fixture = "v2:ACsA1P8EANJJawAAAAADB2Twdb79AGEAYwDSSWsAAAAABTgxazVEfd7iOOZhYgAAAwA"

func TestVersion2Fixture(t *testing.T) {
	require.Equal(t, []byte{1, 2, 0, 0}, expected(t, version2Fixture, compile, 4))
	require.Equal(t, []byte{0, 1, 0, 3}, expected(t, version2Fixture, lint, 4))
	require.Equal(t, version2Fixture, profiles.ForExport(version2Fixture, 1000, today.Add(30*day)))
	require.Empty(t, profiles.ForExport(version2Fixture, 1000, today.Add(31*day)))
}

func TestRowsFromAFastClockDoNotDisplaceANewRun(t *testing.T) {
	nextYear := today.AddDate(1, 0, 0)
	forAnotherBlob := profiles.Learn("", lint, []byte{1, 2, 3}, nextYear)
	waveOf, err := profiles.Decode(profiles.Learn(forAnotherBlob, compile, []byte{0, 0, 5, 0}, today), 4)
	require.NoError(t, err)
	require.Equal(t, []byte{0, 0, 5, 0}, waveOf)

	learnt := profiles.Learn(profiles.Learn("", lint, []byte{1, 0, 0, 0}, nextYear), compile, []byte{0, 0, 5, 0}, today)
	require.Empty(t, profiles.ForExport(learnt, 1<<10, today.AddDate(0, 2, 0)), "both rows expire")
}

func TestARowFromAFastClockAgesFromItsFirstExport(t *testing.T) {
	exported := profiles.ForExport(profiles.Learn("", compile, []byte{1, 0}, today.AddDate(1, 0, 0)), 1000, today)
	require.Equal(t, []byte{1, 0}, expected(t, exported, compile, 2))
	require.Empty(t, profiles.ForExport(exported, 1000, today.Add(31*day)))

	newer := profiles.Learn("", compile, []byte{0, 1}, today.Add(day))
	require.Equal(t, []byte{0, 1}, expected(t, profiles.Merge(newer, exported), compile, 2))
}

func FuzzProfile(f *testing.F) {
	f.Add("v1:Y2Bg42bACRjhLAA")
	f.Add(version2Fixture)
	f.Add(version2Fixture[:len(version2Fixture)/2])
	f.Add(profiles.Encode([]byte{1, 2, 200, 0}))
	f.Fuzz(func(t *testing.T, profile string) {
		if waveOf, err := profiles.Decode(profile, 40); err == nil {
			require.Len(t, waveOf, 40)
		}
		_, _ = profiles.Decode(profiles.ForStep(profile, lint), 4)
		learnt := profiles.Learn(profiles.Merge(version2Fixture, profile), compile, []byte{0, 0, 5, 0}, today)
		_, err := profiles.Decode(learnt, 4)
		require.NoError(t, err)
	})
}

func TestACommandWithoutWordsHasARow(t *testing.T) {
	command := shell("./run-2024")
	require.Empty(t, command)
	profile := profiles.Learn(profiles.Learn("", lint, []byte{0, 1}, today), command, []byte{1, 0}, today)
	require.Equal(t, []byte{1, 0}, expected(t, profile, command, 2))
	require.Equal(t, []byte{0, 1}, expected(t, profile, lint, 2))
}
