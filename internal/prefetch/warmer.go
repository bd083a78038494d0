// Package prefetch gets files ready before a step asks for them: those that any shell needs
// to start, and those that an earlier build's profile lists.
package prefetch

import (
	"context"
	"iter"
	"runtime"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	mountclient "github.com/lazylayer/lazylayer/internal/mountd/client"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// Warmer opens the files that a step's profile lists, ahead of the step. The first use of
// a file takes three or four round trips to the FUSE server, which then happen on a spare
// core, and whose results stay in the kernel's caches.
//
// It is a few threads, which live as long as the daemon. The FUSE server knows them
// by their IDs, and so neither records their reads nor fails a step over them.
type Warmer struct {
	server *mountclient.Client
	tasks  chan func()
}

// StartWarmer must be called before the first mount.
func StartWarmer(server *mountclient.Client) *Warmer {
	tasks, thread := make(chan func(), 256), make(chan int)
	for i := range server.Warmers {
		go func() {
			runtime.LockOSThread()
			thread <- unix.Gettid()
			for task := range tasks {
				task()
			}
		}()
		server.Warmers[i] = uint32(<-thread)
	}
	return &Warmer{server, tasks}
}

// enqueue drops the task if the queue is full, which costs only speed.
func (w *Warmer) enqueue(task func()) {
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

// Warm starts on the overlay that is mounted at dir. Call stop before unmounting it.
func (w *Warmer) Warm(dir string, lowers snapshot.Lowers) (stop func()) {
	return w.warm(dir, lowers.Dirs, func(ctx context.Context) iter.Seq[fs.Expected] { return w.server.ExpectedFiles(ctx, lowers.Chain) })
}

// WarmStored is Warm for an overlay on the stored cache mount that is served at lower.
func (w *Warmer) WarmStored(dir, lower string) (stop func()) {
	return w.warm(dir, []string{lower}, func(ctx context.Context) iter.Seq[fs.Expected] { return w.server.ExpectedInStored(ctx, lower) })
}

func (w *Warmer) warm(dir string, layerDirs []string, expected func(context.Context) iter.Seq[fs.Expected]) (stop func()) {
	overlay, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	job := &warming{ctx: ctx, overlay: overlay}
	w.enqueue(func() {
		for piece := range expected(ctx) {
			job.open(layerDirs[piece.Layer], piece)
		}
	})
	return sync.OnceFunc(func() {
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
	if module, isScript := strings.CutSuffix(piece.Path, ".js"); isScript && piece.Offset == 0 {
		job.lookUp(module) // Node and the bundlers try that name first
	}
	job.lookUp(piece.Path)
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
