package steplist

import (
	"bytes"
	"compress/flate"
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"
)

const regularFile = 0o100644

func numberedFiles(count int) (files []ListedFile) {
	for i := range count {
		files = append(files, ListedFile{fmt.Sprintf("dir%d/file%d", i%7, i), regularFile, fmt.Sprint("checksum ", i)})
	}
	return files
}

func exampleList() List {
	return List{
		IsMax: true, BuildKit: "v0.35.1",
		Dockerfiles: []Dockerfile{{Whole: HashOf("whole"), Without: []Hash{HashOf("rest")}, Arguments: []string{"VERSION"}, Platforms: "linux/amd64"}},
		Steps: []Step{
			{Kind: Image, Stage: "build", Number: 1, Outline: "FROM", TextHash: HashOf("FROM base AS build"), Key: HashOf("image", "key"), Platform: "linux/amd64", Version: "0123456789ab"},
			{Kind: Context, Key: HashOf(Context)},
			{
				Kind: Run, Stage: "build", Number: 2, Key: HashOf("run"), Variables: []string{"PATH", "VERSION"}, Settings: map[string]Hash{"USER": HashOf("user")},
				Inputs: []Input{{Step: 0, IsBase: true}, {Step: 1, Content: HashOf("few"), Files: FilesOf(numberedFiles(3))}, {Step: 1, Content: HashOf("many"), Files: FilesOf(numberedFiles(1000))}},
				Layers: HashOfChain([]digest.Digest{digest.FromString("lower"), digest.FromString("upper")}),
			},
		},
	}
}

// The fixture and the keys are frozen: caches hold them.
func TestVersion1(t *testing.T) {
	text, err := os.ReadFile("testdata/v1.txt")
	require.NoError(t, err)
	list, err := Decode(strings.TrimSpace(string(text)))
	require.NoError(t, err)
	require.Equal(t, exampleList(), *list)
	require.Equal(t, digest.FromString("lazylayer step list v1"), AnchorKey)
	require.Equal(t, digest.FromString("lazylayer step list v1 record"), RecordDigest)
}

func TestVersion2(t *testing.T) {
	text, err := os.ReadFile("testdata/v2.txt")
	require.NoError(t, err)
	list, err := Decode(strings.TrimSpace(string(text)))
	require.NoError(t, err)
	require.Equal(t, []Step{{Kind: Run, Stage: "build", Number: 2, Outline: "RUN make", Line: 7, Key: "key"}}, list.Steps)
}

func TestAListThatIsTooLargeLosesItsLargestSetsOfFilesFirst(t *testing.T) {
	whole := exampleList()
	decode := func(room int) []Input {
		text := whole.Encode(room)
		require.LessOrEqual(t, len(text), room)
		list, err := Decode(text)
		require.NoError(t, err)
		return list.Steps[2].Inputs
	}
	require.Equal(t, exampleList().Steps[2].Inputs, decode(1<<20))
	inputs := decode(2000)
	require.NotNil(t, inputs[1].Files)
	require.Equal(t, Input{Step: 1, Content: HashOf("many")}, inputs[2])
	require.Empty(t, whole.Encode(100))
	require.Empty(t, whole.Encode(-1))
	require.Equal(t, exampleList(), whole, "Encode must not change its list")
}

func deflated(document string) string {
	var compressed bytes.Buffer
	writer, _ := flate.NewWriter(&compressed, flate.BestCompression)
	_, _ = writer.Write([]byte(document))
	_ = writer.Close()
	return base64.RawURLEncoding.EncodeToString(compressed.Bytes())
}

func TestABadListIsRefused(t *testing.T) {
	for want, text := range map[string]string{
		"the limit is 32768":     strings.Repeat("A", MaxEncodedSize+1),
		"limit of 1048576 bytes": deflated(`{"buildkit":"` + strings.Repeat("x", maxDecodedSize) + `"}`),
		"10000 JSON objects":     deflated(`{"steps":[` + strings.Repeat("null,", 100_000) + `{}]}`),
		"invalid input":          deflated(`{"steps":[{"inputs":[{"step":0}]}]}`),
		"an invalid input":       deflated(`{"steps":[{},{"inputs":[{"step":0,"files":{"tables":["AAAA"]}}]}]}`),
		"2000 variables":         deflated(`{"steps":[{"variables":[` + strings.Repeat(`"",`, maxNames) + `""]}]}`),
		"damaged":                "not base64!",
	} {
		_, err := Decode(text)
		require.ErrorContains(t, err, want)
	}
}

func TestAFewChangesAreFoundAmongAnyNumberOfFiles(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, count := range []int{20, maxEntries, maxEntries + 1, 20_000} {
		old := numberedFiles(count)
		summary := FilesOf(old)
		require.LessOrEqual(t, summary.size(), 4600)
		require.Equal(t, Difference{Removed: map[string]int{}}, summary.Compare(old))
		for range 5 {
			now, order := slices.Clone(old), random.Perm(count)
			edited, chmodded, removed := &now[order[0]], &now[order[1]], old[order[2]]
			edited.Checksum, chmodded.Mode, chmodded.Checksum = "edited", 0o100755, "another"
			now[order[2]] = ListedFile{"added", regularFile, "new"}

			difference := summary.Compare(now)
			require.False(t, difference.IsPartial)
			require.Equal(t, map[string]int{strings.Split(removed.Path, "/")[0]: 1}, difference.Removed)
			byPath := map[string]Change{}
			for _, change := range difference.Changes {
				byPath[change.Path] = change
			}
			require.Len(t, byPath, 3)
			require.True(t, byPath["added"].IsNew)
			require.EqualValues(t, regularFile, byPath[edited.Path].OldMode)
			require.EqualValues(t, regularFile, byPath[chmodded.Path].OldMode)
			require.True(t, byPath[chmodded.Path].HadChecksum(old[order[1]].Checksum))
			require.False(t, byPath[chmodded.Path].HadChecksum("another"))
		}
	}
}

func TestManyChangesStillGiveTrueExamples(t *testing.T) {
	old := numberedFiles(5000)
	for _, changed := range []int{100, 800} {
		now := slices.Clone(old)
		for i := range changed {
			now[i].Checksum = "edited"
		}
		difference := FilesOf(old).Compare(now)
		require.True(t, difference.IsPartial)
		require.Empty(t, difference.Removed)
		require.NotEmpty(t, difference.Changes)
		for _, change := range difference.Changes {
			require.Equal(t, "edited", change.Checksum)
			require.False(t, change.IsNew)
		}
	}
}

// FuzzStepList checks that whatever Decode accepts is safe to index, and never names a file that the build does not have.
func FuzzStepList(f *testing.F) {
	example := exampleList()
	compressed, _ := base64.RawURLEncoding.DecodeString(example.Encode(MaxEncodedSize))
	var document bytes.Buffer
	_, _ = document.ReadFrom(flate.NewReader(bytes.NewReader(compressed)))
	f.Add(document.String())
	files := numberedFiles(1000)[:990]
	f.Fuzz(func(t *testing.T, document string) {
		list, err := Decode(deflated(document))
		if err != nil {
			return
		}
		for i, step := range list.Steps {
			for _, input := range step.Inputs {
				require.True(t, 0 <= input.Step && input.Step < i)
				if input.Files != nil {
					for _, change := range input.Files.Compare(files).Changes {
						require.True(t, slices.Contains(files, change.ListedFile))
					}
				}
			}
		}
	})
}
