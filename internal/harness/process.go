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

// Process is a program that runs in the background.
type Process struct {
	command *exec.Cmd
	exited  chan struct{}
	output  lockedBuffer
}

// StartProcess starts command and waits until ready returns true.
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

// Log returns everything that the process has printed.
func (p *Process) Log() string { return p.output.String() }

// AwaitLog waits until the process has printed text the given number of times. patience is the timeout.
func (p *Process) AwaitLog(text string, times int, patience time.Duration) error {
	for deadline := time.Now().Add(patience); strings.Count(p.Log(), text) < times; time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			return fmt.Errorf("%q was not logged %d times within %s:\n%s", text, times, patience, p.Log())
		}
	}
	return nil
}

// Stop sends SIGTERM and waits for the process to exit. It is safe to call more than once.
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

// Kill sends SIGKILL and waits. Use it for a program whose clean shutdown is slow and does not matter.
func (p *Process) Kill() error {
	err := p.command.Process.Kill()
	<-p.exited
	return err
}

// AwaitExit waits for the process to exit, and returns the highest PeakMemory that it sampled.
// It does not use the kernel's figure, because a child's peak starts at that of its parent.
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

// State returns the exit status and resource usage of a stopped process.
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

// PeakMemory adds up the peak resident sizes of the process and its live descendants, in bytes.
// Processes that run the same program share the program's pages, so those pages are counted once.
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

// CPUSoFar returns the CPU time of the process and its live descendants, including children that they have waited for.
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
