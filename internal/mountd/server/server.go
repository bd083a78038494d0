// Package server is the FUSE server's process. It holds indexes, trees, streamed tars and the
// chunk cache. It has no network and no credentials: it asks the daemon for ranges of blobs.
package server

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Decompression can occupy every core, and a new goroutine then waits 10 ms to be scheduled. With spare threads,
// the kernel can run the goroutine that answers a request first.
const spareThreads = 2

// Serve runs until the daemon kills this process.
func Serve(stateDir, encodedSettings string, newFileHash NewFileHash) error {
	// Ignore signals sent to the whole process group, because the daemon may still be finishing builds that need the
	// layers.
	signal.Ignore(syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	listener, err := net.FileListener(os.NewFile(protocol.ListenerFD, protocol.ServerSocket))
	var settings protocol.Settings
	if err != nil || json.Unmarshal([]byte(encodedSettings), &settings) != nil {
		return errors.New("this command is only for lazylayerd's own use")
	}
	if err := syscall.FcntlFlock(protocol.LockFD, syscall.F_SETLK, &syscall.Flock_t{Type: syscall.F_WRLCK}); err != nil {
		return os.NewSyscallError("locking the FUSE server's file", err)
	}
	dir, err := os.Open(stateDir)
	if err != nil {
		return err
	}
	cache, err := fetch.OpenCache(stateDir, settings.CacheSize)
	if err != nil {
		return err
	}
	paceCollections()
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + spareThreads)

	srv := &server{daemon: protocol.Dial(dir, protocol.DaemonSocket), warmers: settings.Warmers, newFileHash: newFileHash}
	srv.layers = newOpenLayers(srv.daemon, cache, stateDir)
	go func() {
		for range time.Tick(idleLifetime) {
			srv.layers.dropIdle()
		}
	}()
	mux := http.NewServeMux()
	protocol.Open.Handle(mux, srv.open)
	protocol.Mount.Handle(mux, srv.mount)
	protocol.MountCache.Handle(mux, srv.mountCache)
	protocol.Checkpoint.Handle(mux, srv.checkpoint)
	protocol.OpenChunks.Handle(mux, srv.openChunks)
	protocol.Snapshot.Handle(mux, srv.snapshot)
	protocol.ExpectedInCacheMount.Handle(mux, srv.expectedInCacheMount)
	protocol.Prefetch.Handle(mux, srv.prefetch)
	protocol.Anticipate.Handle(mux, srv.anticipate)
	protocol.ReadsSince.Handle(mux, srv.readsSince)
	protocol.FetchFiles.Handle(mux, srv.fetchFiles)
	protocol.WriteFiles.Handle(mux, srv.writeFiles)
	protocol.ListFiles.Handle(mux, srv.listFiles)
	protocol.FetchRemaining.Handle(mux, srv.fetchRemaining)
	protocol.CheckIndex.Handle(mux, srv.checkIndex)
	protocol.DropAllBut.Handle(mux, srv.dropAllBut)
	protocol.Drop.Handle(mux, srv.drop)
	protocol.Waits.Handle(mux, srv.waits)
	protocol.ExpectedFiles.Handle(mux, srv.expected)
	protocol.Reopen.Handle(mux, srv.reopen)
	protocol.HeldParts.Handle(mux, srv.heldParts)
	protocol.ReadHeld.Handle(mux, srv.readHeld)
	protocol.MountTars.Handle(mux, mountTars)
	return protocol.NewServer(mux).Serve(listener)
}

type server struct {
	daemon      protocol.Peer
	layers      *openLayers
	warmers     []uint32
	newFileHash NewFileHash
	// These are by where they are mounted.
	trees       syncmap.Map[string, *fs.Tree]
	cacheMounts syncmap.Map[string, *cacheMount]
}

func (srv *server) open(ctx context.Context, request protocol.OpenRequest) (opened protocol.Opened, err error) {
	var layers []*openLayer
	var steps []*opening
	for _, s := range srv.layers.chain(ctx, request.Chain) {
		layers, steps = append(layers, s.layer), append(steps, &s.opening)
	}
	for _, loose := range request.Loose {
		l := srv.layers.layer(ctx, loose)
		layers, steps = append(layers, l), append(steps, &l.opening)
	}
	for i, l := range slices.Concat(request.Chain, request.Loose) {
		err := steps[i].wait(ctx)
		if errors.Is(err, index.ErrUnsupported) {
			opened.Declined = layer.Classify(l.Blob, err)
			if l.IsLazy() && layers[i].isReady() && layers[i].err != nil {
				opened.Declined.Fault = layer.UnsupportedIndex
			}
			break
		}
		if err == nil && l.IsLazy() {
			l.Index, err = layers[i].Chunks().Index.Ref, layers[i].recheck(ctx)
		}
		if err != nil {
			return opened, layer.Classify(l.Blob, err)
		}
		l.Profile = ""
		opened.Served = append(opened.Served, l)
	}
	return opened, nil
}

func (srv *server) mount(ctx context.Context, request protocol.MountRequest) error {
	var group errgroup.Group
	for i, s := range srv.layers.chain(ctx, request.Chain) {
		if dir := request.Dirs[i]; dir != "" {
			group.Go(func() error { return srv.mountOne(ctx, s, dir, request.Chain[i].Tar) })
		}
	}
	return group.Wait()
}

func (srv *server) mountOne(ctx context.Context, s *stack, dir, tar string) error {
	if err := s.wait(ctx); err != nil {
		return err
	}
	s.layer.used.Store(true)
	if s.layer.tar != nil {
		if err := s.layer.tar.linkAt(tar); err != nil {
			return err
		}
	}
	if err := makeMountPoint(dir); err != nil {
		return err
	}
	report := func(cause error) {
		s.layer.failed.Store(true)
		srv.reportReadFailure(dir, layer.Classify(s.layer.key.Blob, cause))
	}
	mounted, err := fs.Mount(dir, s.tree, fs.MountOptions{HonorPrivileges: true, OnReadError: report, IsWarmer: srv.isWarmer})
	if err != nil {
		return err
	}
	srv.layers.holdUntil(&s.opening, mounted.Done())
	srv.trees.Store(dir, s.tree)
	go func() {
		<-mounted.Done()
		srv.trees.CompareAndDelete(dir, s.tree)
	}()
	return nil
}

// makeMountPoint leaves alone any mount that a dead server left at dir. Unmounting it could show an empty directory to
// someone who already has the path.
func makeMountPoint(dir string) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil
}

// reportReadFailure tells the daemon before the reader gets its EIO. If that fails, exiting is the only remaining way to
// make the step fail.
func (srv *server) reportReadFailure(dir string, cause *layer.Error) {
	failure := protocol.ReadFailure{Dir: dir, Cause: cause}
	if err := protocol.ReportReadFailure.Call(context.Background(), srv.daemon, failure); err != nil {
		logrus.WithError(err).Fatalf("could not report a failed read: %v", cause)
	}
}

func (srv *server) isWarmer(thread uint32) bool { return slices.Contains(srv.warmers, thread) }
