// Package fuseconn connects a filesystem to the kernel through FUSE.
package fuseconn

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	// MaxTransfer is the largest read or write.
	MaxTransfer = 128 << 10
	// pollTime is how long the server polls for the next request before it sleeps. A file's first use causes a
	// burst of requests, and in a virtual machine waking the server costs several times as much as answering.
	pollTime = 150 * time.Microsecond
	opRead   = 15
)

// Filesystem answers the kernel's requests. Only slow reads run beside other requests.
type Filesystem interface {
	fuse.RawFileSystem
	// IsQuick reports whether a read takes less time than handing it to another thread.
	IsQuick(*fuse.ReadIn) bool
}

// connection carries requests between the kernel and go-fuse. It replaces go-fuse's own loop, which always
// sleeps between requests.
type connection struct {
	device  int // non-blocking
	answers Filesystem
	server  *fuse.ProtocolServer
	loops   sync.WaitGroup
}

// poller is the only connection that may poll: the one that received the most recent request.
var poller atomic.Pointer[connection]

type message [MaxTransfer + 4096]byte

var messages = sync.Pool{New: func() any { return new([2]message) }}

// Serve starts answering requests. It returns a channel that is closed when the kernel has ended the connection.
func Serve(device int, answers Filesystem, capabilities uint64) <-chan struct{} {
	c := &connection{device: device, answers: answers}
	c.server = fuse.NewProtocolServer(answers, &fuse.MountOptions{
		MaxWrite:                 MaxTransfer,
		MaxBackground:            64,
		EnableSymlinkCaching:     true,
		ExplicitDataCacheControl: true,
		ExtraCapabilities:        fuse.CAP_NO_OPENDIR_SUPPORT | capabilities,
		// Passthrough is unused, and would take the one level of stacking that a step's own overlay needs.
		DisabledCapabilities: fuse.CAP_PASSTHROUGH,
		// Crash on a panic. By default go-fuse would answer EIO, which would go unreported and which a step may ignore.
		PanicHandler: func(value any) fuse.Status { panic(value) },
	})
	c.loops.Go(c.loop)
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.loops.Wait()
		poller.CompareAndSwap(c, nil)
		_ = unix.Close(device)
	}()
	return done
}

// loop answers requests until it gets a read that may be slow. It then starts a new loop to take further
// requests, answers the read, and returns.
func (c *connection) loop() {
	buffers := messages.Get().(*[2]message)
	defer messages.Put(buffers)
	for {
		request := c.receive(&buffers[0])
		if request == nil {
			return
		}
		read := (*fuse.ReadIn)(unsafe.Pointer(&buffers[0]))
		if read.Opcode == opRead && !c.answers.IsQuick(read) {
			c.loops.Go(c.loop)
			c.answer(request, &buffers[1])
			return
		}
		c.answer(request, &buffers[1])
	}
}

// receive waits for the next request. It returns nil once the filesystem is unmounted.
func (c *connection) receive(buffer *message) []byte {
	for start := time.Now(); ; {
		n, err := unix.Read(c.device, buffer[:])
		switch {
		case err == nil:
			poller.Store(c)
			return buffer[:n]
		case errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ECONNABORTED):
			return nil
		case !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.ENOENT):
			panic(fmt.Errorf("reading from /dev/fuse: %w", err))
		case poller.Load() == c && time.Since(start) < pollTime:
			_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // yield, so that polling only uses an idle core
		default:
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(c.device), Events: unix.POLLIN}}, -1)
		}
	}
}

func (c *connection) answer(request []byte, buffer *message) {
	size, status := c.server.HandleRequest([][]byte{request}, [][]byte{buffer[:]})
	if !status.Ok() {
		panic(fmt.Errorf("a FUSE request cannot be answered: %s", status))
	}
	if size > 0 {
		_, _ = unix.Write(c.device, buffer[:size]) // can fail if the requester or the mount is gone
	}
}
