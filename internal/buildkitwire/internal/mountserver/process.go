package mountserver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"sync"
	"syscall"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/sockets"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/syncmap"
)

// process is one life of the child.
type process struct {
	peer
	command *exec.Cmd
	// ended is closed once the child is gone and its death has been reported.
	ended chan struct{}
	death error

	mountMu sync.Mutex                   // one mount call at a time
	mounted syncmap.Map[string, nothing] // directories
}

// startProcess calls onExit when the child ends.
func startProcess(stateDir *os.File, cacheSize int64, onExit func(*process)) (*process, error) {
	listener, err := sockets.ListenIn(stateDir, childSocket)
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	defer listener.Close()
	socket, err := listener.File()
	if err != nil {
		return nil, err
	}
	defer socket.Close()

	p := &process{peer: dial(stateDir, childSocket), ended: make(chan struct{}), command: &exec.Cmd{
		Path:        "/proc/self/exe", // still ours if the binary is replaced on disk
		Args:        []string{"lazylayerd", Command, stateDir.Name(), strconv.FormatInt(cacheSize, 10)},
		Stderr:      os.Stderr,
		ExtraFiles:  []*os.File{socket},
		SysProcAttr: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
	}}
	started := make(chan error)
	go func() {
		// Pdeathsig is tied to the thread that forked, so that thread must live on.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := p.command.Start()
		if started <- err; err != nil {
			return
		}
		defer close(p.ended)
		p.death = fmt.Errorf("lazylayerd's FUSE server ended: %w", p.command.Wait())
		onExit(p)
		p.CloseIdleConnections()
	}()
	return p, <-started
}

func (p *process) hasEnded() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

func (p *process) kill() {
	_ = p.command.Process.Kill()
	<-p.ended
}

func (p *process) mount(ctx context.Context, chain Chain, dirs []string, warmer uint32) error {
	if p.unmounted(dirs) == nil {
		return nil
	}
	// Whatever needs the network happens outside the lock.
	if _, err := methodOpen.call(ctx, p.peer, openRequest{Chain: chain}); err != nil {
		return err
	}
	p.mountMu.Lock()
	defer p.mountMu.Unlock()
	needed := p.unmounted(dirs)
	if needed == nil {
		return nil
	}
	// Not cancelled: the child must not still be mounting when the lock is free.
	if _, err := methodMount.call(context.WithoutCancel(ctx), p.peer, mountRequest{chain, needed, warmer}); err != nil {
		return err
	}
	for _, dir := range dirs {
		if dir != "" {
			p.mounted.Store(dir, nothing{})
		}
	}
	if p.unmounted(dirs) != nil {
		return errors.New("a lazy layer was unmounted as soon as it was mounted")
	}
	return nil
}

// unmounted blanks the directories that this process serves. It returns nil if
// that is all of them.
func (p *process) unmounted(dirs []string) []string {
	var needed []string
	for i, dir := range dirs {
		if _, ok := p.mounted.Load(dir); dir != "" && (!ok || !isMountPoint(dir)) {
			if needed == nil {
				needed = make([]string, len(dirs))
			}
			needed[i] = dir
		}
	}
	return needed
}
