package fs

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/internal/fuseconn"
)

// MountOptions changes how a tree is served.
type MountOptions struct {
	// HonorPrivileges lets set-ID bits and device nodes take effect, as they do in an extracted directory. Use
	// it only for a mount that other users cannot reach.
	HonorPrivileges bool
	// OnReadError is called with the cause of a failed read, before the reader gets EIO.
	OnReadError func(error)
	// IsWarmer reports whether a thread is a warmer, which only reads [ExpectedFiles] into the page cache. A
	// warmer's reads are not recorded as use of a file, and their errors are not reported.
	IsWarmer func(thread uint32) bool
}

// Server serves one mounted tree.
type Server struct {
	dir  string
	done <-chan struct{}
}

// Mount serves tree at dir, read-only. Root mounts directly, even in a user namespace. Any other user needs
// fusermount3.
func Mount(dir string, tree *Tree, options MountOptions) (*Server, error) {
	mount, isRoot := mountWithHelper, os.Geteuid() == 0
	if isRoot {
		mount = mountDirectly
	}
	inodeFlags := fuseconn.InodeFlagsOf(filepath.Dir(dir))
	device, err := mount(dir, options)
	if err != nil {
		return nil, fmt.Errorf("mounting FUSE at %s: %w", dir, err)
	}
	firstInode, release := reserveInodes(dir, len(tree.nodes))
	answers := &protocol{
		RawFileSystem: fuse.NewDefaultRawFileSystem(), tree: tree, options: options,
		firstInode: firstInode, inodeFlags: inodeFlags, generation: rand.Uint32(),
	}
	// Checking ACLs costs a request for each file, so enable it only for a tree that has an ACL. Leave it off
	// under fusermount3, where it would also turn on permission checks against the only user who can access the
	// mount.
	var capabilities uint64
	if tree.hasACLs && isRoot {
		capabilities = fuse.CAP_POSIX_ACL
	}
	done := fuseconn.Serve(device, answers, capabilities)
	go func() {
		<-done
		release()
	}()
	return &Server{dir, done}, nil
}

func mountDirectly(dir string, options MountOptions) (device int, err error) {
	flags := uintptr(unix.MS_RDONLY)
	if !options.HonorPrivileges {
		flags |= unix.MS_NOSUID | unix.MS_NODEV
	}
	return fuseconn.Mount(dir, flags)
}

// mountWithHelper gets the open device from fusermount3, over a socket.
func mountWithHelper(dir string, _ MountOptions) (device int, err error) {
	sockets, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(sockets[0])
	helpers := os.NewFile(uintptr(sockets[1]), "socket")
	defer helpers.Close()
	settings := fmt.Sprintf("ro,fsname=lazylayer,subtype=lazylayer,max_read=%d", fuseconn.MaxTransfer)
	helper := exec.Command("fusermount3", "-o", settings, "--", dir)
	helper.Env, helper.ExtraFiles = []string{"_FUSE_COMMFD=3"}, []*os.File{helpers}
	if output, err := helper.CombinedOutput(); err != nil {
		return 0, fmt.Errorf("%w: %s", err, bytes.TrimSpace(output))
	}
	control := make([]byte, unix.CmsgSpace(4))
	_, size, _, _, err := unix.Recvmsg(sockets[0], make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC|unix.MSG_DONTWAIT)
	if messages, _ := unix.ParseSocketControlMessage(control[:size]); len(messages) == 1 {
		if devices, _ := unix.ParseUnixRights(&messages[0]); len(devices) == 1 {
			return devices[0], unix.SetNonblock(devices[0], true)
		}
	}
	return 0, errors.Join(errors.New("fusermount3 sent no device"), err)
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
