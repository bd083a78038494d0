package lazyworker

import (
	"bufio"
	"context"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
)

// warm looks up, in a step's own overlay and ahead of the step, the files that
// its profile lists. Each lookup is several round trips to the FUSE server, which
// then happen on a spare core and stay in the kernel's cache.
func (l *Layers) warm(ctx context.Context, overlay string, chain mountserver.Chain) {
	paths, err := l.server.Expected(ctx, chain)
	if err != nil {
		return
	}
	defer paths.Close()
	root, err := unix.Open(overlay, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(root)
	for names := bufio.NewReader(paths); ctx.Err() == nil; {
		name, err := names.ReadString(0)
		if err != nil {
			return
		}
		name = name[:len(name)-1]
		lookUp(root, name)
		if stem := strings.TrimSuffix(name, path.Ext(name)); stem != name {
			lookUp(root, stem)
		}
	}
}

func lookUp(root int, name string) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV}
	if fd, err := unix.Openat2(root, name, &how); err == nil {
		_ = unix.Close(fd)
	}
}
