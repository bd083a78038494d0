package fs

import (
	"path"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// freeLookups in one directory lead to no guess: any step has a few.
	freeLookups = 8
	minGuesses  = 16
	maxGuesses  = 1024
	// namesPerGuess bounds the search where few names have the right extension.
	namesPerGuess = 8
)

// guesser is read-ahead for names. It expects a step that opens many files of a
// directory to go on with those that sort next and have the same extension.
type guesser struct {
	mu     sync.Mutex
	trails map[*directory]*trail
}

// trail follows a step through one directory, by positions in its sorted names.
type trail struct {
	lookups int
	guessed []bool
	// The last guesses were wanted from start on, and reached end.
	start, end, wanted int
}

// after takes in a lookup that the kernel had to ask for, and returns the files
// that it makes likely. No file is returned twice.
func (g *guesser) after(dir *directory, name string) (files []Expected) {
	g.mu.Lock()
	defer g.mu.Unlock()
	t := g.trails[dir]
	if t == nil {
		t = &trail{}
		g.trails[dir] = t
	}
	if t.lookups++; t.lookups <= freeLookups {
		return nil
	}
	names := dir.names()
	if t.guessed == nil {
		t.guessed = make([]bool, len(names))
	}
	at, _ := slices.BinarySearch(names, name)
	if t.guessed[at] {
		return nil
	}
	t.guessed[at] = true
	t.moveTo(at)
	prefix, extension := dir.path(), path.Ext(name)
	for limit := min(at+t.wanted*namesPerGuess, len(names)); t.end < limit && len(files) < t.wanted; t.end++ {
		if next := names[t.end]; !t.guessed[t.end] && path.Ext(next) == extension && dir.served(next).is(unix.S_IFREG) {
			t.guessed[t.end] = true
			files = append(files, guessed(prefix+next, dir.served(next).content, len(files)%witnessEvery == 0))
		}
	}
	return files
}

// guessed has a file read only if it is small and here already, so that a wrong
// guess costs no request.
func guessed(path string, c content, isWitness bool) Expected {
	file := Expected{Path: path}
	if c.entry.Size == 0 || !c.isQuick() {
		return file
	}
	if chunks := c.layer.Chunks(); chunks != nil {
		chunks.Expect(int(c.entry.FirstChunk))
	}
	if !isWitness {
		file.Size = c.entry.Size
	}
	return file
}

// moveTo doubles the guesses for a step that has gone through the last ones,
// and starts small again for one that jumps.
func (t *trail) moveTo(at int) {
	wanted := minGuesses
	if t.end <= at && at < t.end+(t.end-t.start) {
		wanted = min(2*t.wanted, maxGuesses)
	}
	t.start, t.end, t.wanted = at, at, wanted
}

// path is empty for the root, and ends in a slash otherwise.
func (d *directory) path() string {
	if d.parent == nil {
		return ""
	}
	return d.parent.dir.path() + d.name + "/"
}
