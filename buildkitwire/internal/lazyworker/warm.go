package lazyworker

import (
	"context"
	"runtime"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/snapshotter"
)

// warmer opens files ahead of a step. The first use of a file takes three or
// four round trips to the FUSE server, which then happen on a spare core, and
// whose results stay in the kernel's caches.
//
// What the server only guesses is looked up, and not read. What a profile lists
// is read too, by one thread that lives as long as the daemon. The server knows
// it by its ID, and so neither records its reads nor fails a step over them.
type warmer struct {
	layers *Layers
	jobs   chan *warming
}

func startWarmer(layers *Layers) *warmer {
	w := &warmer{layers, make(chan *warming, 64)}
	go func() {
		runtime.LockOSThread()
		for job := range w.jobs {
			w.run(job)
		}
	}()
	return w
}

// warming is the work for one step.
type warming struct {
	ctx    context.Context
	lowers snapshotter.Lowers

	mu      sync.RWMutex
	overlay int // negative once the step has ended
}

// warm starts on the overlay that is mounted at dir. Call stop before unmounting it.
func (w *warmer) warm(dir string, lowers snapshotter.Lowers, hasProfile bool) (stop func()) {
	overlay, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	job := &warming{ctx: ctx, lowers: lowers, overlay: overlay}
	if hasProfile {
		enqueue(w.jobs, job)
	}
	guesses := make(chan []string, 64)
	stopGuesses := w.layers.server.Guesses.Watch(lowers.Dirs, func(paths []string) { enqueue(guesses, paths) })
	go job.follow(guesses)
	return sync.OnceFunc(func() {
		stopGuesses()
		close(guesses)
		cancel()
		job.mu.Lock()
		defer job.mu.Unlock()
		_ = unix.Close(job.overlay)
		job.overlay = -1
	})
}

// enqueue drops the work if the queue is full: warming is only ever a gain in speed.
func enqueue[Work any](queue chan<- Work, work Work) {
	select {
	case queue <- work:
	default:
	}
}

func (job *warming) follow(guesses <-chan []string) {
	for paths := range guesses {
		for _, path := range paths {
			job.find(path)
		}
	}
}

func (w *warmer) run(job *warming) {
	for piece := range w.layers.server.Expected(job.ctx, job.lowers.Chain, unix.Gettid()) {
		job.find(piece.Path)
		if piece.Size > 0 {
			// Not through the overlay, where the step may have put anything under that name.
			readIntoCache(job.lowers.Dirs[piece.Layer]+"/"+piece.Path, piece.Offset, piece.Size)
		}
	}
}

// readIntoCache waits for the bytes, so that it never fills the kernel's queue
// of read-ahead, in which the step's own reads would then stand.
func readIntoCache(path string, offset, size int64) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	const longestAdvice = 128 << 10 // the kernel ignores what exceeds its read-ahead
	for start := offset; start < offset+size; start += longestAdvice {
		_ = unix.Fadvise(fd, start, min(longestAdvice, offset+size-start), unix.FADV_WILLNEED)
	}
	var last [1]byte
	_, _ = unix.Pread(fd, last[:], offset+size-1)
}

// find looks up the names that a step tries on its way to a file.
func (job *warming) find(path string) {
	job.lookUp(path)
	if stem, ok := strings.CutSuffix(path, ".js"); ok {
		job.lookUp(stem) // Node tries that name first
	}
}

// lookUp opens nothing, stays inside the overlay, and never waits for the network.
func (job *warming) lookUp(path string) {
	job.mu.RLock()
	defer job.mu.RUnlock()
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV}
	if fd, err := unix.Openat2(job.overlay, path, &how); err == nil {
		_ = unix.Close(fd)
	}
}
