package harness

import (
	"os/exec"
	"path/filepath"
)

// OldBuildx is the [Host.Tool] name of an old buildx, which makes one gRPC call for every small read.
const OldBuildx = "docker-buildx"

// BuildxClient is a buildx client that reaches its builder through the remote driver.
type BuildxClient struct {
	program string
	// Env is the environment that points a program at this client's settings and saved state.
	Env []string
}

// NewBuildxClient creates a client for the builder at address. The client keeps its settings in home.
func NewBuildxClient(program, home, address string) (*BuildxClient, error) {
	c := &BuildxClient{program, []string{
		searchPath(), "HOME=" + home, "BUILDX_BUILDER=remote",
		// Let buildx reach only the builder: no Docker engine, and no host beyond loopback.
		"DOCKER_HOST=unix://" + filepath.Join(home, "none"), "HTTP_PROXY=127.0.0.1:1", "HTTPS_PROXY=127.0.0.1:1",
	}}
	_, err := Output(c.Command("create", "--name=remote", "--driver=remote", address))
	return c, err
}

// Command returns a command that runs buildx standalone, not as a Docker plugin.
func (c *BuildxClient) Command(arguments ...string) *exec.Cmd {
	command := exec.Command(c.program, arguments...)
	command.Env = c.Env
	return command
}
