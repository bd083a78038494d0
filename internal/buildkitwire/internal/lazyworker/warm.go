package lazyworker

import (
	"context"
	"runtime"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/snapshotter"
)

// warmer opens files ahead of a step: those that its profile lists, and those
// that the FUSE server guesses. The first use of a file takes three or four round
// trips to the server, which then happen on a spare core, and whose results stay
// in the kernel's caches.
//
// It is one thread, which lives as long as the daemon. The FUSE server knows it
// by its ID, and so neither records its reads nor fails a step over them.
type warmer struct {
	layers *Layers
	tasks  chan func()
}

func startWarmer(layers *Layers) *warmer {
	tasks, thread := make(chan func(), 256), make(chan int)
	go func() {
		runtime.LockOSThread()
		thread <- unix.Gettid()
		for task := range tasks {
			task()
		}
	}()
	layers.server.Warmer.Store(uint32(<-thread))
	return &warmer{layers, tasks}
}

// enqueue drops the task if the queue is full, which costs only speed.
func (w *warmer) enqueue(task func()) {
	select {
	case w.tasks <- task:
	default:
	}
}

// warming is the work for one step.
type warming struct {
	ctx context.Context

	mu      sync.Mutex
	overlay int // negative once the step has ended
}

// warm starts on the overlay that is mounted at dir. Call stop before unmounting it.
func (w *warmer) warm(dir string, lowers snapshotter.Lowers, hasProfile bool) (stop func()) {
	overlay, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	job := &warming{ctx: ctx, overlay: overlay}
	if hasProfile {
		w.enqueue(func() {
			for piece := range w.layers.server.Expected(ctx, lowers.Chain) {
				job.open(lowers.Dirs[piece.Layer], piece)
			}
		})
	}
	stopGuesses := w.layers.server.Guesses.Watch(lowers.Dirs, func(guess mountserver.Guess) {
		w.enqueue(func() {
			for _, file := range guess.Files {
				job.open(guess.Dir, file)
			}
		})
	})
	return sync.OnceFunc(func() {
		stopGuesses()
		cancel()
		job.mu.Lock()
		defer job.mu.Unlock()
		_ = unix.Close(job.overlay)
		job.overlay = -1
	})
}

func (job *warming) open(layerDir string, piece fs.Expected) {
	if job.ctx.Err() != nil {
		return
	}
	job.lookUp(piece.Path)
	if stem, ok := strings.CutSuffix(piece.Path, ".js"); ok {
		job.lookUp(stem) // Node tries that name first
	}
	if piece.Size > 0 {
		// Not through the overlay, where the step may have put anything under that name.
		readIntoCache(layerDir+"/"+piece.Path, piece.Offset, piece.Size)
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

// lookUp opens nothing, stays inside the overlay, and never waits for the network.
func (job *warming) lookUp(path string) {
	job.mu.Lock()
	defer job.mu.Unlock()
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV}
	if fd, err := unix.Openat2(job.overlay, path, &how); err == nil {
		_ = unix.Close(fd)
	}
}
