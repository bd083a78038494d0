// Package prefetch gets files ready before a step asks for them: the files that any shell needs to start, and
// the files that an earlier build's access profile lists.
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

// Warmer opens the files that a step's access profile lists, ahead of the step. The first use of a file takes
// three or four round trips to the FUSE server. The Warmer makes those on a spare core, and the results stay in
// the kernel's caches.
//
// A Warmer runs on a few threads that live as long as the daemon. The FUSE server recognizes their thread IDs,
// so it does not record their reads, and does not fail a step when one of those reads fails.
type Warmer struct {
	server *mountclient.Client
	tasks  chan func()
}

// StartWarmer starts the Warmer's threads. It must be called before the first mount.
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

// enqueue drops the task if the queue is full, which only makes the step slower.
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

// Warm starts warming the overlay that is mounted at dir. Call stop before unmounting the overlay.
func (w *Warmer) Warm(dir string, lowers snapshot.Lowers) (stop func()) {
	return w.warm(dir, lowers.Dirs, func(ctx context.Context) iter.Seq[fs.Expected] { return w.server.ExpectedFiles(ctx, lowers.Chain) })
}

// WarmStored is like Warm, for an overlay on top of the stored cache mount that is served at lower.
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
		job.lookUp(module) // Node and bundlers try the name without ".js" first
	}
	job.lookUp(piece.Path)
	if piece.Size > 0 {
		// Read from the layer and not through the overlay, where the step may have replaced the file with anything.
		readIntoCache(layerDir+"/"+piece.Path, piece.Offset, piece.Size)
	}
}

// readIntoCache reads a range of a file into the page cache. It waits for the bytes, so that it never fills the
// kernel's read-ahead queue, which would delay the step's own reads.
func readIntoCache(path string, offset, size int64) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	const longestAdvice = 128 << 10 // the kernel ignores advice beyond its read-ahead size
	for start := offset; start < offset+size; start += longestAdvice {
		_ = unix.Fadvise(fd, start, min(longestAdvice, offset+size-start), unix.FADV_WILLNEED)
	}
	var last [1]byte
	_, _ = unix.Pread(fd, last[:], offset+size-1)
}

// lookUp resolves a path to fill the kernel's caches. It does not open the file for reading, stays inside the
// overlay, and never waits for the network.
func (job *warming) lookUp(path string) {
	job.mu.Lock()
	defer job.mu.Unlock()
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV}
	if fd, err := unix.Openat2(job.overlay, path, &how); err == nil {
		_ = unix.Close(fd)
	}
}
