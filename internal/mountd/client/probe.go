package client

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/userns"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// Some kernels can mount FUSE but then handle it wrongly: gVisor and Linux before 5.1 fail to open its directories.
// To detect this, a new server first serves a small tree, which this process reads through an overlay. The daemon
// continues to start meanwhile, and only calls about layers wait for the result.

var errCannotServe = errors.New("overlayfs on FUSE does not work here")

// ProbeOverlay returns an error if this kernel cannot serve layers. To find out, it briefly starts a server in dir,
// which must be empty.
func ProbeOverlay(ctx context.Context, dir string) error {
	c, err := Start(dir, 0, layer.NewTable())
	if err != nil {
		return err
	}
	_, err = c.probedProcess(ctx)
	return errors.Join(err, c.Close())
}

// probedProcess is like process, but also waits for the probe, and returns an error if the probe failed.
func (c *Client) probedProcess(ctx context.Context) (*process, error) {
	p, err := c.process()
	if err != nil {
		return nil, err
	}
	select {
	case <-p.probed:
		return p, p.cannotServe
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (c *Client) probe(p *process) {
	defer close(p.probeCleared)
	if c.probePassed.Load() {
		close(p.probed)
		return
	}
	dir := probeDir(c.stateDir.Name())
	defer dir.clear()
	defer close(p.probed)
	wasAsked, err := dir.try(p.Peer)
	switch {
	case err == nil:
		c.probePassed.Store(true)
	case wasAsked && !p.isAlive():
		p.kill()
		p.cannotServe = p.death // not the kernel's fault, so the next server repeats the probe
	default:
		p.cannotServe = &layer.Error{Fault: layer.Unsupported, Err: fmt.Errorf("%w: %w", errCannotServe, err)}
		if !c.wasOff {
			c.table.TurnedOff(p.cannotServe)
			logrus.Warnf("lazy layers are off after all, so layers are extracted: %v", p.cannotServe)
		}
	}
}

// probeDir is the path of the state directory. The probe works in a subdirectory of it.
type probeDir string

func (d probeDir) path(name string) string { return filepath.Join(string(d), "probe", name) }
func (d probeDir) overlay() string         { return d.path("overlay") }

// try runs the probe. wasAsked reports whether the server was called. If so, the server either holds its lock or has
// died.
func (d probeDir) try(server protocol.Peer) (wasAsked bool, err error) {
	d.clear() // a killed daemon may have left mounts and files
	for _, name := range []string{"", "bottom", "top", "upper", "work", "overlay"} {
		if err := os.MkdirAll(d.path(name), 0o700); err != nil {
			return false, err
		}
	}
	mounts := []protocol.TarMount{{Tar: tarOf(probeBottom), Dir: d.path("bottom")}, {Tar: tarOf(probeTop), Dir: d.path("top")}}
	if err := protocol.MountTars.Call(context.Background(), server, mounts); err != nil {
		return true, err
	}
	if err := unix.Mount("overlay", d.overlay(), "overlay", 0, d.overlayOptions()); err != nil {
		return true, fmt.Errorf("mounting the overlay: %w", err)
	}
	return true, checkProbeTree(d.overlay())
}

// overlayOptions returns the same mount options that a step's root file system gets.
func (d probeDir) overlayOptions() string {
	escaped := func(name string) string {
		return strings.NewReplacer(`\`, `\\`, `,`, `\,`, `:`, `\:`).Replace(d.path(name))
	}
	options := fmt.Sprintf("lowerdir=%s:%s,upperdir=%s,workdir=%s,index=off,xino=on",
		escaped("top"), escaped("bottom"), escaped("upper"), escaped("work"))
	if userns.RunningInUserNS() {
		options += ",userxattr"
	}
	return options
}

// clear removes the probe's mounts and files. Anything that it cannot remove is left for the next start.
func (d probeDir) clear() {
	if errors.Join(detach(d.overlay()), detach(d.path("top")), detach(d.path("bottom"))) == nil {
		_ = os.RemoveAll(d.path(""))
	}
}
