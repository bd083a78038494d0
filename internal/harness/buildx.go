package harness

import (
	"os/exec"
	"path/filepath"
)

// OldBuildx is the Tool that makes a call for every small read.
const OldBuildx = "docker-buildx"

// BuildxClient is a buildx whose builder is of the remote driver.
type BuildxClient struct {
	program string
	// Env leads a program to the client's settings and notes.
	Env []string
}

// NewBuildxClient keeps its settings in home.
func NewBuildxClient(program, home, address string) (*BuildxClient, error) {
	c := &BuildxClient{program, []string{
		searchPath(), "HOME=" + home, "BUILDX_BUILDER=remote",
		// Nothing but the builder is to be reached: no Docker engine, and nothing beyond loopback.
		"DOCKER_HOST=unix://" + filepath.Join(home, "none"), "HTTP_PROXY=127.0.0.1:1", "HTTPS_PROXY=127.0.0.1:1",
	}}
	_, err := Output(c.Command("create", "--name=remote", "--driver=remote", address))
	return c, err
}

// Command runs buildx by itself, not as Docker's plugin.
func (c *BuildxClient) Command(arguments ...string) *exec.Cmd {
	command := exec.Command(c.program, arguments...)
	command.Env = c.Env
	return command
}
