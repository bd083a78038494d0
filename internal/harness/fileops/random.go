package main

// Every choice depends only on the seed and on which names exist. So two filesystems that behave alike print the same
// lines, and the first line that differs has the operation that went wrong, or that saw an earlier one's damage.

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	page = 4 << 10
	// chunk is the unit in which a stored mount's files are fetched.
	chunk = 256 << 10
	// These are the IDs of the user other than root, and of that user's second group.
	otherUser, otherGroup, secondGroup = 12, 34, 56
	// sparseDir has the files that are only ever changed in whole pages.
	sparseDir = "sparse"
)

// player applies operations to the working directory.
type player struct {
	*rand.Rand
	source *rand.ChaCha8
	// held has descriptors that stay open while other operations rename, change or delete their files.
	held []int
	// notes and paths are what the current operation chose and saw, and the names to describe after it.
	notes []any
	paths []string
}

func applyRandom(dir string, seed, count int) error {
	unix.Umask(0)
	if err := errors.Join(os.MkdirAll(filepath.Join(dir, sparseDir), 0o777), syscall.Setgroups([]int{secondGroup})); err != nil {
		return err
	}
	if err := os.Chdir(dir); err != nil {
		return err
	}
	var key [32]byte
	copy(key[:], fmt.Sprint(seed))
	source := rand.NewChaCha8(key)
	p := &player{Rand: rand.New(source), source: source}
	var names []string
	for _, name := range slices.Sorted(maps.Keys(operations)) {
		names = append(names, slices.Repeat([]string{name}, operations[name].weight)...)
	}
	for range count {
		if err := p.play(oneOf(p, names...)); err != nil {
			return err
		}
	}
	return removeSockets()
}

// play runs one operation, as root or as the other user, and prints a line.
func (p *player) play(name string) error {
	p.notes, p.paths = nil, nil
	user := oneOf(p, "root", "root", "user")
	if user == "user" {
		if err := errors.Join(syscall.Setegid(otherGroup), syscall.Seteuid(otherUser)); err != nil {
			return err
		}
	}
	unix.Umask(oneOf(p, 0, 0, 0o002, 0o022))
	result := outcome(operations[name].apply(p))
	err := errors.Join(syscall.Seteuid(0), syscall.Setegid(0))
	for _, path := range p.paths {
		p.note(fmt.Sprintf("(%s is %s, in %s)", path, describePath(path), describePath(filepath.Dir(path))))
	}
	fmt.Println(append([]any{name, user, result}, p.notes...)...)
	return err
}

// removeSockets is needed because a stored mount has none.
func removeSockets() error {
	return filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type() == fs.ModeSocket {
			return os.Remove(path)
		}
		return err
	})
}

func (p *player) note(values ...any) { p.notes = append(p.notes, values...) }

func oneOf[T any](p *player, choices ...T) T { return choices[p.IntN(len(choices))] }

// noted returns a choice, and puts it in the operation's line.
func noted[T any](p *player, format string, choice T) T {
	p.note(fmt.Sprintf(format, choice))
	return choice
}

// There are few names, so that operations often meet each other's files.
var (
	dirNames  = []string{"a", "b", "c"}
	fileNames = []string{"f", "g", "h", ".wh.f", "with space", "é"}
)

// path tries random paths that end in one of the names, and returns the first that is wanted. It sometimes returns any
// path, to provoke errors. It lists no directory, which would hide faults in looking up a name that was never listed.
func (p *player) path(names []string, isWanted func(mode uint32, err error) bool) (path string) {
	tries := 40
	if p.IntN(12) == 0 {
		tries, names = 1, slices.Concat(dirNames, fileNames)
	}
	for range tries {
		path = oneOf(p, names...)
		for range p.IntN(3) {
			path = oneOf(p, dirNames...) + "/" + path
		}
		var stat unix.Stat_t
		err := unix.Lstat(path, &stat)
		if errors.Is(err, unix.ENOENT) && unix.Access(filepath.Dir(path), unix.F_OK) != nil {
			continue
		}
		if isWanted(stat.Mode&unix.S_IFMT, err) {
			break
		}
	}
	p.paths = append(p.paths, path)
	return path
}

func (p *player) unused(names []string) string {
	return p.path(names, func(_ uint32, err error) bool { return errors.Is(err, unix.ENOENT) })
}

func (p *player) existing(names []string) string {
	return p.path(names, func(_ uint32, err error) bool { return err == nil })
}

func (p *player) regularFile() string {
	return p.path(fileNames, func(mode uint32, _ error) bool { return mode == unix.S_IFREG })
}

func (p *player) someNames() []string { return oneOf(p, fileNames, fileNames, dirNames) }

func (p *player) anything() string { return p.existing(p.someNames()) }

func (p *player) mode() uint32 {
	special := oneOf[uint32](p, 0, 0, 0, unix.S_ISUID, unix.S_ISGID, unix.S_ISVTX, unix.S_ISUID|unix.S_ISGID)
	return noted(p, "mode=%o", special|oneOf[uint32](p, 0o777, 0o777, 0o777, 0o775, 0o767, 0o755, 0o666, 0o640, 0o070, 0))
}

// offset is usually at or near the start of a chunk.
func (p *player) offset() int64 {
	return noted(p, "offset=%d", max(0, p.Int64N(4)*chunk+oneOf(p, 0, -1, 1, -page, -p.Int64N(3*page), p.Int64N(chunk))))
}

func (p *player) length() int {
	return noted(p, "length=%d", oneOf(p, 1, 2, page, chunk, 1+p.IntN(100), 1+p.IntN(5*page), 1+p.IntN(3*chunk)))
}

// data is random, or now and then all zeros, which a filesystem may take for a hole.
func (p *player) data() []byte {
	data := make([]byte, p.length())
	if p.IntN(8) > 0 {
		_, _ = p.source.Read(data) // it cannot fail
	}
	return data
}

// withOpen calls use on a new descriptor. O_NONBLOCK keeps a FIFO from stopping the program.
func (p *player) withOpen(path string, flags int, mode uint32, use func(fd int) error) error {
	fd, err := unix.Open(path, flags|unix.O_NONBLOCK, mode)
	if err != nil {
		return err
	}
	err = use(fd)
	p.note("fstat:", describeDescriptor(fd))
	return errors.Join(err, unix.Close(fd))
}

// withFile calls use on a held descriptor, or on a new one for an existing file.
func (p *player) withFile(flags int, use func(fd int) error) error {
	if len(p.held) == 0 || p.IntN(4) > 0 {
		return p.withOpen(p.regularFile(), flags, 0, use)
	}
	fd := p.held[noted(p, "held=%d", p.IntN(len(p.held)))]
	err := use(fd)
	p.note("fstat:", describeDescriptor(fd))
	return err
}
