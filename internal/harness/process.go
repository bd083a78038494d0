package harness

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// Process is a program in the background.
type Process struct {
	command *exec.Cmd
	exited  chan struct{}
	output  lockedBuffer
}

// StartProcess returns once ready reports true.
func StartProcess(command *exec.Cmd, ready func(*Process) bool) (*Process, error) {
	p := &Process{command: command, exited: make(chan struct{})}
	command.Stdout, command.Stderr = &p.output, &p.output
	command.WaitDelay = 5 * time.Second
	if err := command.Start(); err != nil {
		return nil, err
	}
	go func() {
		defer close(p.exited)
		_ = command.Wait()
	}()
	for timeout := time.After(time.Minute); !ready(p); {
		select {
		case <-time.After(2 * time.Millisecond):
		case <-p.exited:
			return nil, fmt.Errorf("it ended at once, with %s: %s", command.ProcessState, p.Log())
		case <-timeout:
			return nil, errors.Join(fmt.Errorf("it did not start within a minute: %s", p.Log()), p.Stop())
		}
	}
	return p, nil
}

// Log is all that the process has printed.
func (p *Process) Log() string { return p.output.String() }

// AwaitLog returns once the process has printed text so many times.
func (p *Process) AwaitLog(text string, times int, patience time.Duration) error {
	for deadline := time.Now().Add(patience); strings.Count(p.Log(), text) < times; time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			return fmt.Errorf("%q was not logged %d times within %s:\n%s", text, times, patience, p.Log())
		}
	}
	return nil
}

// Stop sends SIGTERM and waits. It may be called again.
func (p *Process) Stop() error {
	_ = p.command.Process.Signal(syscall.SIGTERM)
	select {
	case <-p.exited:
		return nil
	case <-time.After(time.Minute):
		_ = p.command.Process.Kill()
		<-p.exited
		return fmt.Errorf("it ignored SIGTERM for a minute: %s", p.Log())
	}
}

// Kill is for a program whose orderly exit is slow, and of no interest.
func (p *Process) Kill() error {
	err := p.command.Process.Kill()
	<-p.exited
	return err
}

// AwaitExit returns the last PeakMemory that was seen. The kernel's own figure
// for a child would begin with that of its parent.
func (p *Process) AwaitExit() (peakMemory int64) {
	for tick := time.Tick(5 * time.Millisecond); ; {
		select {
		case <-tick:
			peakMemory = max(peakMemory, p.PeakMemory())
		case <-p.exited:
			return peakMemory
		}
	}
}

// State says how a stopped process ended, and what it used.
func (p *Process) State() *os.ProcessState { return p.command.ProcessState }

// Family maps the IDs of the process and its descendants to their command lines.
func (p *Process) Family() map[int][]string {
	family := map[int][]string{}
	var add func(pid int)
	add = func(pid int) {
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		family[pid] = strings.Split(strings.TrimSuffix(string(line), "\x00"), "\x00")
		lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
		for _, list := range lists {
			children, _ := os.ReadFile(list)
			for field := range strings.FieldsSeq(string(children)) {
				if child, err := strconv.Atoi(field); err == nil {
					add(child)
				}
			}
		}
	}
	add(p.command.Process.Pid)
	return family
}

// PeakMemory adds up the peak resident sizes of the living family, in bytes.
// Processes of one program share its pages, which therefore count once.
func (p *Process) PeakMemory() (total int64) {
	programPages := map[string]int64{}
	for pid := range p.Family() {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		field := func(name string) (kibibytes int64) {
			_, rest, _ := strings.Cut(string(status), name+":")
			_, _ = fmt.Sscan(rest, &kibibytes)
			return kibibytes << 10
		}
		program, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
		if err != nil {
			program = strconv.Itoa(pid)
		}
		total += field("VmHWM") - min(programPages[program], field("RssFile"))
		programPages[program] = max(programPages[program], field("RssFile"))
	}
	return total
}

// CPUSoFar is what the living family has used, with the children that it has waited for.
func (p *Process) CPUSoFar() (total time.Duration) {
	const tick, firstTime, times = 10 * time.Millisecond, 11, 4 // see proc_pid_stat(5)
	for pid := range p.Family() {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		if fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(fields) >= firstTime+times {
			for _, field := range fields[firstTime:][:times] {
				ticks, _ := strconv.Atoi(field)
				total += time.Duration(ticks) * tick
			}
		}
	}
	return total
}

type lockedBuffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.String()
}
