package fs

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// MountOptions changes how a tree is served.
type MountOptions struct {
	// HonorPrivileges lets set-ID bits and device nodes take effect, as they do
	// in an extracted directory. Use it only where other users cannot reach.
	HonorPrivileges bool
	// OnReadError learns why a read fails, before the reader gets its bare EIO.
	OnReadError func(error)
	// IsWarmer reports whether a thread only reads [ExpectedFiles] into the page
	// cache. Its reads are not taken for use, and their errors go unreported.
	IsWarmer func(thread uint32) bool
}

// Server serves one mounted tree.
type Server struct {
	dir  string
	done chan struct{}
}

// Mount serves tree at dir, read-only. Root, also of a user namespace, mounts
// directly; any other user needs fusermount3.
func Mount(dir string, tree *Tree, options MountOptions) (*Server, error) {
	settings := &fuse.MountOptions{
		Name:                     "lazylayer",
		FsName:                   "lazylayer",
		Options:                  []string{"ro"},
		MaxBackground:            64,
		DisableSplice:            true, // replies come from memory
		EnableSymlinkCaching:     true,
		ExplicitDataCacheControl: true,
		ExtraCapabilities:        fuse.CAP_NO_OPENDIR_SUPPORT,
		// go-fuse would answer EIO, which nobody would hear of and a step may ignore.
		PanicHandler: func(value any) fuse.Status { panic(value) },
	}
	if os.Geteuid() == 0 {
		settings.DirectMountStrict, settings.AllowOther = true, true
		settings.Options = []string{"default_permissions"}
		settings.DirectMountFlags = unix.MS_RDONLY
		if !options.HonorPrivileges {
			settings.DirectMountFlags |= unix.MS_NOSUID | unix.MS_NODEV
		}
	}
	server, err := fuse.NewServer(&protocol{fuse.NewDefaultRawFileSystem(), tree, options}, dir, settings)
	if err != nil {
		return nil, fmt.Errorf("mounting FUSE at %s: %w", dir, err)
	}
	s := &Server{dir: dir, done: make(chan struct{})}
	go func() {
		defer close(s.done)
		server.Serve()
	}()
	return s, nil
}

// Done is closed once the tree is unmounted and nothing uses it any more.
func (s *Server) Done() <-chan struct{} { return s.done }

// Unmount detaches the mount even if it is busy. Open files go on working
// until they are closed or this process ends.
func (s *Server) Unmount() error {
	if os.Geteuid() == 0 {
		return os.NewSyscallError("unmount "+s.dir, unix.Unmount(s.dir, unix.MNT_DETACH))
	}
	if output, err := exec.Command("fusermount3", "-u", "-z", "--", s.dir).CombinedOutput(); err != nil {
		return fmt.Errorf("unmounting %s: %w: %s", s.dir, err, bytes.TrimSpace(output))
	}
	return nil
}
