package fs_test

import (
	"bytes"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/harness"
)

const iconCount = 1000

func icon(i int) string { return fmt.Sprintf("lib/icons/%04d.js", i) }

// iconMount acts as both a step and the warmer that follows the server's guesses.
type iconMount struct {
	t       *testing.T
	dir     string
	chunks  *fs.Chunks
	source  *countingSource
	guesses chan []fs.Expected
	warming atomic.Bool
}

func mountIcons(t *testing.T) *iconMount {
	var files entries
	for i := range iconCount {
		files = append(files, file(icon(i)), file(icon(i)+".map"))
	}
	blob, ref := compress(t, harness.Tar(files...))
	m := &iconMount{t: t, source: &countingSource{Source: fetch.File(bytes.NewReader(blob))}, guesses: make(chan []fs.Expected, 1)}
	layer := openLayer(t, m.source, ref)
	tree, err := fs.Stack(nil, layer)
	require.NoError(t, err)
	m.chunks, m.dir = layer.Chunks(), serve(t, tree, fs.MountOptions{
		IsWarmer: func(uint32) bool { return m.warming.Load() },
		OnGuess:  func(files []fs.Expected) { m.guesses <- files },
	})
	return m
}

func (m *iconMount) read(path string) {
	content, err := readFile(m.dir + "/" + path)
	require.NoError(m.t, err)
	require.Equal(m.t, "content of "+path, string(content))
}

// warm reads the files that the server has just guessed, as the warmer would, and returns them.
func (m *iconMount) warm() (files []fs.Expected) {
	select {
	case files = <-m.guesses:
	default:
	}
	m.warming.Store(true)
	defer m.warming.Store(false)
	for _, file := range files {
		if file.Size > 0 {
			m.read(file.Path)
		}
	}
	return files
}

func TestGuessesRunAheadOfAStepAndStayInItsProfile(t *testing.T) {
	m := mountIcons(t)
	require.NoError(t, m.chunks.Complete(t.Context(), 0))
	var unforeseen, warmed []string
	foreseen := map[string]bool{}
	for i := range iconCount {
		if !foreseen[icon(i)] {
			unforeseen = append(unforeseen, icon(i))
		}
		m.read(icon(i))
		for _, file := range m.warm() {
			require.NotContains(t, foreseen, file.Path)
			if foreseen[file.Path] = true; file.Size > 0 {
				warmed = append(warmed, file.Path)
			}
		}
	}
	require.Less(t, len(unforeseen), 20)
	require.Len(t, foreseen, iconCount-len(unforeseen), "only files that the step went on to read")
	require.Greater(t, len(warmed), iconCount*9/10)

	next := mountIcons(t).chunks
	require.NoError(t, fetch.Replay([]*fetch.Reader{next.Reader}, fetch.Record([]*fetch.Reader{m.chunks.Reader}))[0])
	require.Len(t, slices.DeleteFunc(next.Waves(), func(wave byte) bool { return wave == 0 }), iconCount)
}

func TestScatteredLookupsCauseFewGuessesAndNoRequests(t *testing.T) {
	m := mountIcons(t)
	var counts []int
	for i := 0; i < iconCount; i += 80 {
		require.FileExists(t, m.dir+"/"+icon(i))
		counts = append(counts, len(m.warm()))
	}
	require.Equal(t, []int{0, 0, 0, 0, 0, 0, 0, 0, 16, 16, 16, 16, 16}, counts)
	require.EqualValues(t, 1, m.source.requests.Load(), "the index alone")
}
