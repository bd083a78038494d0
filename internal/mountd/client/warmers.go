package client

import (
	"context"
	"encoding/gob"
	"runtime"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// warmers are the threads that open the files that a step's access profile lists, ahead of the step. The first use of
// a file takes three or four round trips to the FUSE server. A warmer makes those on a spare core, and the results
// stay in the kernel's caches.
//
// The FUSE server recognizes their thread IDs, so it does not record their reads, and does not fail a step when one
// of those reads fails.
type warmers struct {
	threads []uint32
	tasks   chan func()
}

// startWarmers starts enough threads for a step's root file system and two cache mounts. They end with ctx.
func startWarmers(ctx context.Context) warmers {
	w, started := warmers{tasks: make(chan func(), 256)}, make(chan int)
	for range 3 {
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			started <- unix.Gettid()
			for {
				select {
				case task := <-w.tasks:
					task()
				case <-ctx.Done():
					return
				}
			}
		}()
		w.threads = append(w.threads, uint32(<-started))
	}
	return w
}

// warming is the work for one step.
type warming struct {
	ctx context.Context

	mu      sync.Mutex
	overlay int // negative once the step has ended
}

// Warm starts warming the overlay that is mounted at dir. layerDirs has the mount points of its layers or of its
// stored cache mount, and "" for an extracted layer. Call stop before unmounting the overlay.
func (c *Client) Warm(dir string, layerDirs []string) (stop func()) {
	overlay, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	job := &warming{ctx: ctx, overlay: overlay}
	select {
	case c.warmers.tasks <- func() { job.run(c, layerDirs) }:
	default: // the queue is full, which only makes the step slower
	}
	return sync.OnceFunc(func() {
		cancel()
		job.mu.Lock()
		defer job.mu.Unlock()
		_ = unix.Close(job.overlay)
		job.overlay = -1
	})
}

func (job *warming) run(c *Client, layerDirs []string) {
	encoded, err := ask(job.ctx, c, protocol.ExpectedFiles.Call, layerDirs)
	if err != nil {
		return
	}
	defer encoded.Close()
	for decoder := gob.NewDecoder(encoded); ; {
		var piece fs.Expected
		if decoder.Decode(&piece) != nil || job.ctx.Err() != nil {
			return
		}
		job.open(layerDirs[piece.Layer], piece)
	}
}

func (job *warming) open(layerDir string, piece fs.Expected) {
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
	const stayInside = unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: stayInside}
	if fd, err := unix.Openat2(job.overlay, path, &how); err == nil {
		_ = unix.Close(fd)
	}
}
