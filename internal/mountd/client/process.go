package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/util/sockets"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// process is one run of the server.
type process struct {
	protocol.Peer
	command *exec.Cmd
	onExit  func(*process)
	ending  sync.Once
	// isKilled is set before the server is killed, because a hung server may keep its lock.
	isKilled atomic.Bool
	// ended is closed once the server is gone or given up on, and its death has been reported.
	ended chan struct{}
	death *layer.Error
	lock  *os.File // see isAlive

	// probed is closed once cannotServe is set, and probeCleared once the probe's mounts are gone.
	probed, probeCleared chan struct{}
	cannotServe          error
	// overdue counts the calls that are still running although waitBriefly has stopped waiting for them.
	overdue atomic.Int32

	mountMu sync.Mutex                    // one mount call at a time
	mounted syncmap.Map[string, struct{}] // the directories that this server has mounted
}

// startProcess starts the server, and calls onExit when the server ends.
func startProcess(stateDir *os.File, settings protocol.Settings, onExit func(*process)) (*process, error) {
	listener, err := sockets.ListenIn(stateDir, protocol.ServerSocket)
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
	lock, err := newLockFile(stateDir.Name())
	if err != nil {
		return nil, err
	}

	p := &process{
		Peer: protocol.Dial(stateDir, protocol.ServerSocket), lock: lock, onExit: onExit,
		ended: make(chan struct{}), probed: make(chan struct{}), probeCleared: make(chan struct{}),
	}
	encodedSettings, _ := json.Marshal(settings) // this type always marshals
	p.command = &exec.Cmd{
		Path:        "/proc/self/exe", // works even if the binary has been replaced on disk
		Args:        []string{"lazylayerd", protocol.Command, stateDir.Name(), string(encodedSettings)},
		Stderr:      os.Stderr,
		ExtraFiles:  []*os.File{socket, lock},
		SysProcAttr: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
	}
	started := make(chan error)
	go func() {
		// Keep this thread alive while the server runs: Pdeathsig fires when the thread that forked exits.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := p.command.Start()
		started <- err
		if err == nil {
			p.end(p.command.Wait())
		}
	}()
	if err := <-started; err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	go p.watchMounts(hungAfter)
	return p, nil
}

// end reports the server's death, once.
func (p *process) end(cause error) {
	p.ending.Do(func() {
		defer close(p.ended)
		defer p.lock.Close()
		p.death = &layer.Error{Fault: layer.ServerEnded, Err: fmt.Errorf("lazylayerd's FUSE server ended: %w", cause)}
		p.onExit(p)
		p.CloseIdleConnections()
	})
}

func (p *process) hasEnded() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

func (p *process) mount(ctx context.Context, chain layer.Chain, dirs []string) error {
	if p.unmounted(dirs) == nil {
		return nil
	}
	// Do all network requests before taking the lock.
	if _, err := protocol.Open.Call(ctx, p.Peer, protocol.OpenRequest{Chain: chain}); err != nil {
		return err
	}
	p.mountMu.Lock()
	defer p.mountMu.Unlock()
	needed := p.unmounted(dirs)
	if needed == nil {
		return nil
	}
	// Ignore cancellation, so that the server has finished mounting before the lock is released.
	request := protocol.MountRequest{Chain: chain, Dirs: needed}
	if err := protocol.Mount.Call(context.WithoutCancel(ctx), p.Peer, request); err != nil {
		return err
	}
	for _, dir := range dirs {
		if dir != "" {
			p.mounted.Store(dir, struct{}{})
		}
	}
	if p.unmounted(dirs) != nil {
		return errors.New("a lazy layer was unmounted as soon as it was mounted")
	}
	return nil
}

// unmounted returns a copy of dirs with "" in place of each directory that this process already serves. It returns
// nil if the process serves all of them.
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
