package mountserver

import (
	"context"
	"errors"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"
	"unicode/utf8"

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
func Serve(stateDir, cacheSize string) error {
	// A signal to the whole process group must not take the layers away from
	// builds that the parent is still finishing.
	signal.Ignore(syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	listener, err := net.FileListener(os.NewFile(listenerFD, childSocket))
	maxBytes, sizeErr := strconv.ParseInt(cacheSize, 10, 64)
	if err != nil || sizeErr != nil {
		return errors.New("this command is only for lazylayerd's own use")
	}
	dir, err := os.Open(stateDir)
	if err != nil {
		return err
	}
	cache, err := fetch.OpenCache(stateDir, maxBytes)
	if err != nil {
		return err
	}
	paceCollections()
	// Decoding can fill every core, and a goroutine then waits 10 ms for its
	// turn. With threads to spare, the kernel lets an answer go first.
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 2)

	c := &child{parent: dial(dir, parentSocket)}
	c.shelf = newShelf(c.parent, cache, stateDir)
	go func() {
		for range time.Tick(idleLifetime) {
			c.shelf.dropIdle()
		}
	}()
	mux := http.NewServeMux()
	methodOpen.handle(mux, c.open)
	methodMount.handle(mux, c.mount)
	methodPrefetch.handle(mux, c.prefetch)
	methodAnticipate.handle(mux, c.anticipate)
	methodProfiles.handle(mux, c.profiles)
	methodComplete.handle(mux, c.complete)
	methodCheck.handle(mux, c.check)
	methodKeepOnly.handle(mux, c.keepOnly)
	methodWaits.handle(mux, c.waits)
	downloadExpected.handle(mux, c.expected)
	downloadRebuilt.handle(mux, c.rebuild)
	methodPing.handle(mux, func(context.Context, nothing) (nothing, error) { return nothing{}, nil })
	return newServer(mux).Serve(listener)
}

type child struct {
	parent peer
	shelf  *shelf
	warmer atomic.Uint32 // the ID of a thread of the parent
}

func (c *child) open(ctx context.Context, request openRequest) (opened Opened, err error) {
	var layers []*openLayer
	var steps []*opening
	for _, s := range c.shelf.chain(ctx, request.Chain) {
		layers, steps = append(layers, s.layer), append(steps, &s.opening)
	}
	for _, loose := range request.Loose {
		l := c.shelf.layer(ctx, loose)
		layers, steps = append(layers, l), append(steps, &l.opening)
	}
	for i, layer := range slices.Concat(request.Chain, request.Loose) {
		err := steps[i].wait(ctx)
		if errors.Is(err, index.ErrUnsupported) {
			opened.Declined = &Declined{Reason: err.Error(), ForItsIndex: layer.IsLazy() && layers[i].isReady() && layers[i].err != nil}
			break
		}
		if err == nil && layer.IsLazy() {
			layer.Index, err = layers[i].Chunks().Index.Ref, layers[i].recheck(ctx)
		}
		if err != nil {
			return opened, err
		}
		layer.Profile = ""
		opened.Served = append(opened.Served, layer)
	}
	return opened, nil
}

func (c *child) mount(ctx context.Context, request mountRequest) (nothing, error) {
	c.warmer.Store(request.Warmer)
	var group errgroup.Group
	for i, s := range c.shelf.chain(ctx, request.Chain) {
		if dir := request.Dirs[i]; dir != "" {
			group.Go(func() error { return c.mountOne(ctx, s, dir, request.Chain[i].Tar) })
		}
	}
	return nothing{}, group.Wait()
}

func (c *child) mountOne(ctx context.Context, s *stack, dir, tar string) error {
	if err := s.wait(ctx); err != nil {
		return err
	}
	// What a dead server left stays underneath. Whoever was told of that mount must never find an empty directory.
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	s.layer.used.Store(true)
	if s.layer.tar != nil {
		if err := s.layer.tar.keepAt(tar); err != nil {
			return err
		}
	}
	report := func(cause error) {
		s.layer.failed.Store(true)
		// The reader gets its EIO only after the parent knows. If the parent
		// cannot be told, dying is the one way left to fail the step.
		if _, err := methodReadFailure.call(context.Background(), c.parent, readFailure{dir, cause.Error()}); err != nil {
			logrus.WithError(err).Fatalf("could not report a failed read: %v", cause)
		}
	}
	passOn := func(files []fs.Expected) {
		// JSON would turn such a name into that of another file.
		files = slices.DeleteFunc(files, func(file fs.Expected) bool { return !utf8.ValidString(file.Path) })
		go func() { _, _ = methodGuess.call(context.Background(), c.parent, Guess{dir, files}) }()
	}
	server, err := fs.Mount(dir, s.tree, fs.MountOptions{HonorPrivileges: true, OnReadError: report, IsWarmer: c.isWarmer, OnGuess: passOn})
	if err != nil {
		return err
	}
	c.shelf.holdUntil(&s.opening, server.Done())
	return nil
}

func (c *child) prefetch(ctx context.Context, request prefetchRequest) (nothing, error) {
	stacks := c.shelf.chain(ctx, request.Chain)
	layers := make([]*openLayer, len(stacks))
	for i, s := range stacks {
		layers[i] = s.layer
	}
	c.replay(ctx, layers, request.Chain)
	top := stacks[len(stacks)-1]
	err := top.wait(ctx)
	if err == nil {
		top.tree.Prefetch(request.Paths)
	}
	return nothing{}, err
}
