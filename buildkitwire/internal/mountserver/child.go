package mountserver

import (
	"context"
	"errors"
	"net"
	"net/http"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
)

// listenerFD is the child's socket, which the parent opens so that calls can
// queue while the child starts.
const listenerFD = 3

// Serve is the child process. It runs until its parent kills it.
func Serve(stateDir string) error {
	// A signal to the whole process group must not take the layers away from
	// builds that the parent is still finishing.
	signal.Ignore(syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	listener, err := net.FileListener(os.NewFile(listenerFD, childSocket))
	if err != nil {
		return errors.New("this command is only for lazylayerd's own use")
	}
	dir, err := os.Open(stateDir)
	if err != nil {
		return err
	}
	cache, err := fetch.OpenCache(stateDir, 0)
	if err != nil {
		return err
	}
	// Nearly all that opening a chain allocates stays, so collecting a small
	// heap over and over only delays the step. Untouched, this costs no memory.
	headroom := make([]byte, 24<<20)
	defer runtime.KeepAlive(headroom)

	// Decoding can fill every core, and a goroutine then waits 10 ms for its
	// turn. With threads to spare, the kernel lets an answer go first.
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 2)

	c := &child{parent: dial(dir, parentSocket)}
	c.stacks = newStacks(c.parent, cache)
	go func() {
		for range time.Tick(idleLifetime) {
			c.stacks.dropIdle()
		}
	}()
	mux := http.NewServeMux()
	methodOpen.handle(mux, c.open)
	methodMount.handle(mux, c.mount)
	methodPrefetch.handle(mux, c.prefetch)
	methodPing.handle(mux, func(context.Context, nothing) (nothing, error) { return nothing{}, nil })
	return newServer(mux).Serve(listener)
}

type child struct {
	parent peer
	stacks *stacks
}

func (c *child) open(ctx context.Context, chain Chain) (opened Opened, err error) {
	for _, s := range c.stacks.get(chain) {
		err := s.wait(ctx)
		if errors.Is(err, index.ErrUnsupported) {
			opened.Declined = err.Error()
			break
		}
		if err == nil {
			err = s.recheck(ctx)
		}
		if err != nil {
			return opened, err
		}
		opened.Lazy = append(opened.Lazy, s.layer.Ref())
	}
	return opened, nil
}

func (c *child) mount(ctx context.Context, request mountRequest) (nothing, error) {
	var group errgroup.Group
	for i, s := range c.stacks.get(request.Chain) {
		if dir := request.Dirs[i]; dir != "" {
			group.Go(func() error { return c.mountOne(ctx, s, dir) })
		}
	}
	return nothing{}, group.Wait()
}

func (c *child) mountOne(ctx context.Context, s *stack, dir string) error {
	if err := s.wait(ctx); err != nil {
		return err
	}
	if err := detach(dir); err != nil { // what a dead server left
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	report := func(cause error) {
		s.failed.Store(true)
		// The reader gets its EIO only after the parent knows. If the parent
		// cannot be told, dying is the one way left to fail the step.
		if _, err := methodReadFailure.call(context.Background(), c.parent, readFailure{dir, cause.Error()}); err != nil {
			logrus.WithError(err).Fatalf("could not report a failed read: %v", cause)
		}
	}
	server, err := fs.Mount(dir, s.tree, fs.MountOptions{HonorPrivileges: true, OnReadError: report})
	if err != nil {
		return err
	}
	c.stacks.holdUntil(s, server.Done())
	return nil
}

func (c *child) prefetch(ctx context.Context, request prefetchRequest) (nothing, error) {
	stacks := c.stacks.get(request.Chain)
	top := stacks[len(stacks)-1]
	err := top.wait(ctx)
	if err == nil {
		top.tree.Prefetch(request.Paths)
	}
	return nothing{}, err
}
