package integration

// These tests check that a running step survives outages.
// Stock is not exposed to them, because it downloads its layers before the step starts.

import (
	"fmt"
	"net"
	"net/http"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func withRealPatience(options harness.DaemonOptions) harness.DaemonOptions {
	options.Env = append([]string{realPatience}, options.Env...)
	return options
}

// outage simulates a six-second outage, which begins at the first GET request after arm is called.
type outage struct {
	isArmed atomic.Bool
	began   atomic.Pointer[time.Time]
}

func (o *outage) arm() { o.isArmed.Store(true) }

func (o *outage) applies(r *http.Request) bool {
	if !o.isArmed.Load() || r.Method != http.MethodGet {
		return false
	}
	o.began.CompareAndSwap(nil, new(time.Now()))
	return time.Since(*o.began.Load()) < 6*time.Second
}

func TestAStepOutlastsAnOutage(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	for status, play := range map[string]fault{"503 Service Unavailable": slowDown, "429 Too Many Requests": answerWith(http.StatusTooManyRequests)} {
		for mode, options := range bothModes {
			s.run(status+", "+mode, func(s *scene) {
				var down outage
				front := s.faultyFront(onlyWhile(down.applies, play))
				build := s.build(start(s.T, withRealPatience(options)), readAll(midStep(s.T, down.arm)+";"), harness.ImportFlags(front+"/cache")...)
				requireLazyHit(s.T, build, root)
				require.NotNil(s, down.began.Load())
				if !options.Snapshotter {
					require.Contains(s, build.Progress, "lazylayer: waiting for registry "+front+": "+status)
				}
			})
		}
		s.run(status+", s3", func(s *scene) {
			var down outage
			b := s.startBucket()
			root := rootOf(s.T, s.buildAndStop(s.ours(), s.dockerfile(describeRoot), b.flags(chunked)...))
			b = b.at(s.faultyFrontOf(b.Address, onlyWhile(down.applies, play)))
			build := s.build(start(s.T, withRealPatience(harness.DaemonOptions{})), readAll(midStep(s.T, down.arm)+";"), "--import-cache", b.attributes)
			requireLazyHit(s.T, build, root)
			require.Contains(s, build.Progress, `lazylayer: waiting for the s3 bucket "cache": `+status)
		})
	}
	for name, c := range map[string]struct {
		after string
		flags []string
	}{
		"a copy":       {after: "\nFROM scratch\nCOPY --from=cached /app/big /"},
		"a tar output": {flags: []string{"--output", "type=tar,dest=" + filepath.Join(t.TempDir(), "root.tar")}},
		"a push":       {flags: pushTo(startRegistry(t, t.TempDir()).Address + "/app")},
		"an export":    {flags: harness.ExportFlags(startRegistry(t, t.TempDir()).Address+"/cache", chunked)},
	} {
		s.run(name, func(s *scene) {
			var down outage
			front := s.faultyFront(onlyWhile(down.applies, slowDown))
			build := s.build(start(s.T, withRealPatience(harness.DaemonOptions{})), "RUN "+midStep(s.T, down.arm)+c.after, append(harness.ImportFlags(front+"/cache"), c.flags...)...)
			require.Contains(s, build.Progress, "lazylayer: waiting for registry "+front)
		})
	}
	s.run("cat", func(s *scene) {
		var down outage
		down.arm()
		front := s.faultyFront(onRanges(new(atomic.Int32), down.applies, slowDown))
		require.Len(s, printed(s.T, "cat", front+"/cache", "/app/big"), 24_000_000)
	})
}

func mirrorConfig(registry, mirror string) string {
	return fmt.Sprintf("[registry.%q]\nhttp = true\nmirrors = [%q]\n[registry.%[2]q]\nhttp = true", registry, mirror)
}

// mirrored starts a daemon that uses a mirror for a registry. The daemon's snapshotter, if any, uses the mirror too.
func (s *scene) mirrored(options harness.DaemonOptions, registry, mirror string) *harness.Daemon {
	options.Config = mirrorConfig(registry, mirror)
	return start(s.T, withRealPatience(options))
}

func TestAFailingMirrorIsPassedOver(t *testing.T) {
	s := newScene(t)
	root, blobs := s.fillAndDescribe(), len(s.cacheLayers())
	for mode, options := range bothModes {
		s.run("it stops answering under a step, "+mode, func(s *scene) {
			var isHung atomic.Bool
			var hung atomic.Int32
			registry, mirror := s.faultyFront(noFault), s.faultyFront(onRanges(&hung, func(*http.Request) bool { return isHung.Load() }, hang))
			step := readAll(midStep(s.T, func() { isHung.Store(true) }) + ";")
			requireLazyHit(s.T, s.build(s.mirrored(options, registry, mirror), step, harness.ImportFlags(registry+"/cache")...), root)
			require.Positive(s, hung.Load())
			require.Less(s, int(hung.Load()), 2*blobs, "only the requests that were under way may meet it")
		})
		s.run("it answers 404, "+mode, func(s *scene) {
			var asked, reads atomic.Int32
			missing := answerWith(http.StatusNotFound)
			registry, mirror := s.faultyFront(noFault), s.faultyFront(firstOf(onRanges(&asked, always, onRangesCountingReads(&reads, missing)), missing))
			s.requireAllRead(s.mirrored(options, registry, mirror), registry, root)
			require.Positive(s, asked.Load())
			require.LessOrEqual(s, int(reads.Load()), blobs)
		})
	}
	s.run("it drops connection attempts", func(s *scene) {
		// The mirror serves the cache's manifest and config before it starts dropping connections.
		// Otherwise BuildKit would wait half a minute for each of them.
		config := must(s.registry.Manifest("cache", "latest"))(s.T).Config.Digest.String()
		var listener *droppingListener
		mirror := s.unstartedFront(func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
			if w.Header().Set("Connection", "close"); path.Base(r.URL.Path) == config {
				listener.beginDropping(s.T)
			}
			registry.ServeHTTP(w, r)
		})
		listener = &droppingListener{TCPListener: mirror.Listener.(*net.TCPListener), closed: s.Context().Done()}
		mirror.Listener = listener
		mirror.Start()
		registry := s.faultyFront(noFault)
		daemon := s.mirrored(harness.DaemonOptions{}, registry, listener.Addr().String())
		s.requireAllRead(daemon, registry, root)
		require.Contains(s, daemon.Log(), "waiting for registry "+listener.Addr().String())
	})
}

// droppingListener can leave connection attempts unanswered, as a firewall does.
type droppingListener struct {
	*net.TCPListener
	isDropping atomic.Bool
	closed     <-chan struct{}
}

// beginDropping stops accepting connections and fills the kernel's accept queue, so new attempts get no answer.
func (l *droppingListener) beginDropping(t *testing.T) {
	if l.isDropping.Swap(true) {
		return
	}
	socket, err := l.SyscallConn()
	assert.NoError(t, err)
	assert.NoError(t, socket.Control(func(fd uintptr) { assert.NoError(t, syscall.Listen(int(fd), 0)) }))
	for {
		connection, err := net.DialTimeout("tcp", l.Addr().String(), 200*time.Millisecond)
		if err != nil {
			return
		}
		t.Cleanup(func() { _ = connection.Close() })
	}
}

func (l *droppingListener) Accept() (net.Conn, error) {
	if l.isDropping.Load() {
		<-l.closed
	}
	return l.TCPListener.Accept()
}

func TestAProxyThatIsSlowToBeginIsAskedOnce(t *testing.T) {
	s := newScene(t)
	layer := s.layersOf("base")[1].Digest.String()
	for mode, options := range bothModes {
		s.run(mode, func(s *scene) {
			var asked atomic.Int32
			front := s.front(func(r *http.Request) {
				if r.Method == http.MethodGet && path.Base(r.URL.Path) == layer {
					asked.Add(1)
					time.Sleep(13 * time.Second) // longer than the stall timeout of a range request
				}
			})
			build := must(start(s.T, withRealPatience(options)).Build("FROM " + front + "/base\nRUN echo built"))(s.T)
			requireLazyHit(s.T, build, "built")
			require.EqualValues(s, 1, asked.Load())
		})
	}
}

func TestAReadNeverQueuesBehindStreams(t *testing.T) {
	s := newScene(t)
	s.pushLazy("lazy", harness.Tar(harness.File("far/a", 0o644, harness.Content(1, 1<<20)), harness.File("far/b", 0o644, []byte("hello\n"))))
	var layers [][]byte
	for i := range uint64(3) {
		layers = append(layers, harness.Tar(harness.File(fmt.Sprint(i), 0o644, harness.Content(i, 1<<20))))
	}
	require.NoError(t, s.registry.PushImage("plain", ocispec.ImageConfig{}, layers...))
	for _, concurrency := range []int32{1, 3} {
		s.run(fmt.Sprint(concurrency), func(s *scene) {
			// The streamed layers' downloads take every request slot, and finish only after the step has read its file.
			var streams atomic.Int32
			allBegun, hasRead := make(chan struct{}), make(chan struct{})
			await := func(event chan struct{}) {
				select {
				case <-event:
				case <-time.After(30 * time.Second):
					s.Error("the read and the streams wait for each other")
				}
			}
			streamed := s.layersOf("plain")
			front := s.front(func(r *http.Request) {
				for _, layer := range streamed {
					if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, layer.Digest.String()) {
						if streams.Add(1) == concurrency {
							close(allBegun)
						}
						await(hasRead)
					}
				}
			})
			daemon := start(s.T, withRealPatience(harness.DaemonOptions{Config: fmt.Sprintf("[system]\nmaxRegistryConcurrency = %d", concurrency)}))
			step := midStep(s.T, func() { await(allBegun) }) + " && cat /far/b && " + midStep(s.T, sync.OnceFunc(func() { close(hasRead) }))
			build := must(daemon.Build(fmt.Sprintf("FROM %s/plain AS plain\nFROM %[1]s/lazy\nRUN %s\nCOPY --from=plain /0 /", front, step)))(s.T)
			requireLazyHit(s.T, build, "hello")
		})
	}
}
