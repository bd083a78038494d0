package server

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// mountTars serves the layers of the daemon's probe, each until it is unmounted.
func mountTars(_ context.Context, mounts []protocol.TarMount) error {
	var tree *fs.Tree
	for _, mount := range mounts {
		opened, err := layerInMemory(mount.Tar)
		if err != nil {
			return err
		}
		var server *fs.Server
		tree, err = fs.Stack(tree, opened)
		if err == nil {
			server, err = fs.Mount(mount.Dir, tree, fs.MountOptions{HonorPrivileges: true})
		}
		if err != nil {
			return errors.Join(err, opened.Close())
		}
		go func() {
			<-server.Done()
			_ = opened.Close()
		}()
	}
	return nil
}

func layerInMemory(archive []byte) (opened *fs.Layer, err error) {
	fd, err := unix.MemfdCreate("layer", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "layer")
	_, err = file.Write(archive)
	if err == nil {
		opened, err = fs.ReopenLayer("of the probe", "", file)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return opened, nil
}
