package harness

import (
	"os/exec"
	"regexp"
)

// Relay is a running `lazylayerd relay`.
type Relay struct {
	*Process
	Address string
}

var relayingOn = regexp.MustCompile(`relaying on (.+)\n`)

// StartRelay starts `lazylayerd relay` and waits until it listens.
func (h *Host) StartRelay(env []string, arguments ...string) (*Relay, error) {
	program, err := h.Path(Lazylayerd)
	if err != nil {
		return nil, err
	}
	command := exec.Command(program, append([]string{"relay"}, arguments...)...)
	command.Env = append([]string{searchPath()}, env...)
	process, err := StartProcess(command, func(p *Process) bool { return relayingOn.MatchString(p.Log()) })
	if err != nil {
		return nil, err
	}
	return &Relay{process, relayingOn.FindStringSubmatch(process.Log())[1]}, nil
}
