package mountserver

import (
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
)

// process is one life of the child.
type process struct {
	peer
	command *exec.Cmd
	// ended is closed once the child is gone and its death has been reported.
	ended chan struct{}

	mountMu sync.Mutex // one mount call at a time
	mounted sync.Map   // directory → nothing
}

// startProcess calls onExit, with the result of the wait, when the child ends.
func startProcess(stateDir *os.File, onExit func(*process, error)) (*process, error) {
	listener, err := listen(stateDir, childSocket)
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
		Args:        []string{"lazylayerd", Command, stateDir.Name()},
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
		onExit(p, p.command.Wait())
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
