package fs

import (
	"path"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// freeLookups is the number of lookups in a directory that cause no guess, because every step makes a few.
	freeLookups = 8
	minGuesses  = 16
	maxGuesses  = 1024
	// namesPerGuess limits how many names are searched per guess, for directories where few have the right extension.
	namesPerGuess = 8
)

// guesser is read-ahead for file names. When a step opens many files in a directory, the guesser predicts that
// the step will continue with the files that sort next and have the same extension.
type guesser struct {
	mu     sync.Mutex
	trails map[*directory]*trail
}

// trail tracks a step's lookups in one directory, by position in the directory's sorted names.
type trail struct {
	lookups int
	guessed []bool
	// The last round aimed for wanted guesses, and searched the positions from start to end.
	start, end, wanted int
}

// after records a lookup that missed the kernel's cache, and returns the files that are likely to be opened
// next. No file is returned twice.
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

// guessed returns the Expected for a guessed file. It asks for the content to be read only if the file is small
// and already on this machine, so that a wrong guess costs no request.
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

// moveTo starts a round of guesses at a position. It doubles the number of guesses if the step has worked
// through the previous ones, and goes back to the minimum if the step has jumped elsewhere.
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
