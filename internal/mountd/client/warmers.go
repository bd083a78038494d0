package client

import (
	"context"
	"encoding/gob"
	"runtime"
	"strconv"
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
	mu   sync.Mutex
	root int // of the mount that the step uses; negative once the step has ended
}

// Warm starts warming the overlay that is mounted at dir. layerDirs has the mount points of its layers, and "" for an
// extracted layer. Call stop before unmounting the overlay.
func (c *Client) Warm(dir string, layerDirs []string) (stop func()) {
	return warm(c, dir, protocol.ExpectedFiles, layerDirs, func(job *warming, piece fs.Expected) {
		if module, isScript := strings.CutSuffix(piece.Path, ".js"); isScript && piece.Offset == 0 {
			_ = unix.Close(job.lookUp(module)) // Node and bundlers try the name without ".js" first
		}
		_ = unix.Close(job.lookUp(piece.Path))
		if piece.Size > 0 {
			// Read from the layer and not through the overlay, where the step may have replaced the file with anything.
			readIntoCache(layerDirs[piece.Layer]+"/"+piece.Path, piece.Offset, piece.Size)
		}
	})
}

// WarmCacheMount is Warm for a lazy cache mount.
func (c *Client) WarmCacheMount(dir string) (stop func()) {
	return warm(c, dir, protocol.ExpectedInCacheMount, dir, func(job *warming, piece fs.Expected) {
		found := job.lookUp(piece.Path)
		defer unix.Close(found)
		var stat unix.Statx_t // the step may have replaced the file with anything
		err := unix.Statx(found, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat)
		if err == nil && stat.Mode&unix.S_IFMT == unix.S_IFREG {
			readIntoCache("/proc/self/fd/"+strconv.Itoa(found), piece.Offset, piece.Size)
		}
	})
}

func warm[Request any](c *Client, dir string, list protocol.Stream[Request], request Request, read func(*warming, fs.Expected)) (
	stop func(),
) {
	root, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	job := &warming{root: root}
	run := func() {
		encoded, err := ask(ctx, c, list.Call, request)
		if err != nil {
			return
		}
		defer encoded.Close()
		for decoder := gob.NewDecoder(encoded); ; {
			var piece fs.Expected
			if decoder.Decode(&piece) != nil || ctx.Err() != nil {
				return
			}
			read(job, piece)
		}
	}
	select {
	case c.warmers.tasks <- run:
	default: // the queue is full, which only makes the step slower
	}
	return sync.OnceFunc(func() {
		cancel()
		job.mu.Lock()
		defer job.mu.Unlock()
		_ = unix.Close(job.root)
		job.root = -1
	})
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

// lookUp resolves a path, which fills the kernel's caches, and returns a descriptor for it or -1. It does not open the
// file for reading, stays inside the mount, and never waits for the network.
func (job *warming) lookUp(path string) int {
	job.mu.Lock()
	defer job.mu.Unlock()
	const stayInside = unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV
	fd, err := unix.Openat2(job.root, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: stayInside})
	if err != nil {
		return -1
	}
	return fd
}
