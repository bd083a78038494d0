package lazyworker

import (
	"context"
	"runtime"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/snapshotter"
	"github.com/lazylayer/lazylayer/fs"
)

// warmer opens the files that a step's profile lists, ahead of the step. The
// first use of a file takes three or four round trips to the FUSE server, which
// then happen on a spare core, and whose results stay in the kernel's caches.
//
// It is one thread, which lives as long as the daemon. The FUSE server knows it
// by its ID, and so neither records its reads nor fails a step over them.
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

	mu      sync.Mutex
	overlay int // negative once the step has ended
}

// warm starts on the overlay that is mounted at dir. Call stop before unmounting it.
func (w *warmer) warm(dir string, lowers snapshotter.Lowers) (stop func()) {
	overlay, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	job := &warming{ctx: ctx, lowers: lowers, overlay: overlay}
	select {
	case w.jobs <- job:
	default:
	}
	return sync.OnceFunc(func() {
		cancel()
		job.mu.Lock()
		defer job.mu.Unlock()
		_ = unix.Close(job.overlay)
		job.overlay = -1
	})
}

func (w *warmer) run(job *warming) {
	buffer := make([]byte, fs.MaxWarmedSize)
	for file := range w.layers.server.Expected(job.ctx, job.lowers.Chain, unix.Gettid()) {
		job.lookUp(file.Path)
		if stem, ok := strings.CutSuffix(file.Path, ".js"); ok {
			job.lookUp(stem) // Node tries that name first
		}
		// Not through the overlay, where the step may have put anything under that name.
		if file.Read {
			if fd, err := unix.Open(job.lowers.Dirs[file.Layer]+"/"+file.Path, unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
				_, _ = unix.Read(fd, buffer)
				_ = unix.Close(fd)
			}
		}
	}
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
