package integration

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// uploads counts the blob bytes that a registry has received, including partial uploads, and the finished uploads.
type uploads struct{ bytes, finished atomic.Int64 }

func (u *uploads) count(w http.ResponseWriter, r *http.Request, registry http.Handler) {
	if strings.Contains(r.URL.Path, "/blobs/uploads/") {
		r.Body = countedBody{r.Body, &u.bytes}
		if r.Method == http.MethodPut {
			defer u.finished.Add(1)
		}
	}
	registry.ServeHTTP(w, r)
}

type countedBody struct {
	io.ReadCloser
	count *atomic.Int64
}

func (b countedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.count.Add(int64(n))
	return n, err
}

// await returns a shell command that waits until the given number of blobs is uploaded, and fails after a timeout.
func (u *uploads) await(t *testing.T, blobs int64) string {
	return midStep(t, func() {
		for deadline := time.Now().Add(2 * time.Minute); u.finished.Load() < blobs; time.Sleep(10 * time.Millisecond) {
			if time.Now().After(deadline) {
				panic(http.ErrAbortHandler)
			}
		}
	})
}

func TestLayersAreSentWhileLaterStepsRunAndAFailedBuildMovesNoTag(t *testing.T) {
	s := newScene(t)
	var sent uploads
	cache := s.faultyFront(sent.count) + "/cache"
	daemon := s.ours()
	build, err := daemon.Build(s.dockerfile("RUN "+sent.await(t, 4)+" && exit 7"), harness.CacheFlags(cache, chunked+",on-failure=false")...)
	requireFailure(t, build, err, "exit code: 7")
	require.Greater(t, sent.bytes.Load(), int64(24_000_000+4<<20), "the base image's layers must be among them")
	_, err = s.registry.Manifest("cache", "latest")
	require.Error(t, err)

	stamp := stampOf(t, s.build(daemon, printStamp, harness.CacheFlags(cache, chunked)...))
	s.requireChunked(s.cacheLayers())
	requireLazyHit(t, s.build(s.ours(), "RUN true\n"+printStamp, s.importFlags()...), stamp)
}

func TestModeMinSendsNoByteOfAnotherStage(t *testing.T) {
	s := newScene(t)
	var sent uploads
	dockerfile := s.dockerfile("FROM " + s.ref("base") + "\nCOPY --from=cached /stamp /\nRUN " + sent.await(t, 3))
	export := func(cache string) []string {
		return []string{"--export-cache", "type=registry,mode=min," + chunked + ",ref=" + cache}
	}
	daemon := s.ours()
	must(daemon.Build(dockerfile, export(s.faultyFront(sent.count)+"/cache")...))(t)
	require.Len(t, s.cacheLayers(), 4)
	require.Less(t, sent.bytes.Load(), sizeOf(s.cacheLayers())+64<<10)

	// BuildKit exports every record that has a blob, so early compression must not attach blobs to records.
	daemon = s.ours()
	_, err := daemon.Build(dockerfile+" && false", harness.CacheFlags(s.ref("failed"), chunked+",on-failure=false")...)
	require.Error(t, err)
	must(daemon.Build(dockerfile, export(s.ref("cache"))...))(t)
	require.Len(t, s.cacheLayers(), 4)
	require.Less(t, s.bigLayer().Size, int64(20<<20))
}

func isPatch(r *http.Request) bool { return r.Method == http.MethodPatch }

// afterAMegabyte lets an upload begin before it meets a fault.
func afterAMegabyte(play fault) fault {
	return func(w http.ResponseWriter, r *http.Request, behind http.Handler) {
		_, _ = io.CopyN(io.Discard, r.Body, 1<<20)
		play(w, r, behind)
	}
}

// takeAndHang reads a whole request, and never answers.
func takeAndHang(w http.ResponseWriter, r *http.Request, behind http.Handler) {
	_, _ = io.Copy(io.Discard, r.Body)
	hang(w, r, behind)
}

func TestALayerThatCannotBeStreamedIsSentOnceItIsComplete(t *testing.T) {
	s := newScene(t)
	for name, play := range map[string]fault{
		"refused":        answerWith(http.StatusMethodNotAllowed),
		"reset":          reset,
		"too large":      afterAMegabyte(answerWith(http.StatusRequestEntityTooLarge)),
		"idle too long":  afterAMegabyte(answerWith(http.StatusRequestTimeout)),
		"never answered": takeAndHang,
	} {
		s.run(name, func(s *scene) {
			repository, daemon := strings.ReplaceAll(name, " ", "-"), s.ours()
			var sent uploads
			front := s.faultyFront(firstOf(onlyWhile(isPatch, play), sent.count))
			stamp := stampOf(s.T, s.build(daemon, "RUN "+sent.await(s.T, 4), harness.CacheFlags(front+"/"+repository, chunked)...))
			require.Contains(s, daemon.Log(), "a layer is sent only once it is complete")
			s.requireChunked(must(s.registry.Manifest(repository, "latest"))(s.T).Layers)
			requireLazyHit(s.T, s.build(s.ours(), printStamp, harness.ImportFlags(s.ref(repository))...), stamp)
		})
	}
}

// An upload's URL holds its offset. Version 3 of Distribution refuses a URL whose offset is out of date, even for a
// DELETE, and gives the current URL to a GET. Debian has version 2, so a front plays that part.
func TestACancelledUploadIsDeleted(t *testing.T) {
	s := newScene(t)
	var begun, deleted atomic.Int32
	front := s.faultyFront(onlyWhile(isUpload, func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		switch {
		case isPatch(r):
			begun.Add(1)
			takeAndHang(w, r, registry)
		case r.Method == http.MethodGet:
			answerWith(http.StatusNoContent, "Location", r.URL.String()+"&current", "Range", "0-1048575")(w, r, registry)
		case r.Method == http.MethodDelete && !r.URL.Query().Has("current"):
			harness.Fail(w, r, http.StatusRequestedRangeNotSatisfiable)
		case r.Method == http.MethodDelete:
			defer deleted.Add(1)
			fallthrough
		default:
			registry.ServeHTTP(w, r)
		}
	}))
	awaitUpload := midStep(t, func() {
		assert.Eventually(t, func() bool { return begun.Load() > 0 }, time.Minute, 10*time.Millisecond)
	})
	build, err := s.ours().Build(s.dockerfile("RUN "+awaitUpload+" && exit 7"), harness.CacheFlags(front+"/cache", chunked)...)
	requireFailure(t, build, err, "exit code: 7")
	require.Eventually(t, func() bool { return deleted.Load() >= begun.Load() }, 20*time.Second, 10*time.Millisecond)
}

func TestEachExportGetsItsOwnCompressionLevel(t *testing.T) {
	s := newScene(t)
	dockerfile, flags := s.onBase("RUN seq 300000 > /numbers\n"), pushTo(s.ref("app"))
	for _, level := range []string{"1", "12"} {
		flags = append(flags, harness.ExportFlags(s.ref("level"+level), "compression=zstd:chunked,compression-level="+level)...)
	}
	s.buildAndStop(s.ours(), dockerfile, flags...)
	image := s.layersOf("app")
	diffID := s.diffIDsOf(must(s.registry.Manifest("app", "latest"))(t))[2]
	blobs := map[digest.Digest]bool{}
	for _, repository := range []string{"level1", "level12"} {
		layers := must(s.registry.Manifest(repository, "latest"))(t).Layers
		layers = slices.DeleteFunc(layers, func(layer ocispec.Descriptor) bool {
			return layer.Annotations[diffIDKey] != diffID.String() || layer.Annotations[tocAnnotation] == ""
		})
		s.requireChunked(layers)
		blobs[layers[0].Digest] = true
		_, executed := s.buildAndStop(s.ours(), dockerfile, append(harness.ImportFlags(s.ref(repository)), pushTo(s.ref("app"))...)...).Runs()
		require.Zero(t, executed)
		require.Equal(t, image, s.layersOf("app"), "each cache keeps the image's own blobs")
	}
	require.Len(t, blobs, 2)
}

func TestABaseIsNotSentAgainWhenTheStepAboveItChanges(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.onBase("RUN echo 1"), s.cacheFlags(chunked)...)
	before := digestsOf(s.cacheLayers())
	s.link.TakeTraffic()
	// Use another level, so that recompressing the base would produce different blobs.
	s.buildAndStop(s.ours(), s.onBase("RUN echo 2 > /two"), s.cacheFlags("compression=zstd:chunked,compression-level=9")...)
	require.Less(t, s.link.TakeTraffic().BytesUp, int64(64<<10))
	require.Len(t, slices.DeleteFunc(digestsOf(s.cacheLayers()), func(blob digest.Digest) bool { return slices.Contains(before, blob) }), 1)
}

func (s *scene) indexOf(layer ocispec.Descriptor) *index.Index {
	blob := bytes.NewReader(must(os.ReadFile(s.registry.BlobPath(layer.Digest)))(s.T))
	return must(index.OpenAny(blob, must(index.Describe(blob, blob.Size()))(s.T)))(s.T)
}

func TestDatabaseWritesGrowWithTheLayersAndNotTheirSquare(t *testing.T) {
	s := newScene(t)
	commits := func(layers int) (total int) {
		daemon, dockerfile := s.ours(), s.onBase()
		for i := range layers {
			dockerfile += fmt.Sprintf("\nRUN echo %d > /%[1]d", i)
		}
		s.buildAndStop(daemon, dockerfile, harness.ExportFlags(s.ref("cache"), chunked)...)
		databases := must(filepath.Glob(daemon.StateDir + "/lazylayer-v1/*/*.db"))(t)
		require.Len(t, databases, 2)
		for _, path := range databases {
			db := must(bolt.Open(path, 0, &bolt.Options{ReadOnly: true}))(t)
			require.NoError(t, db.View(func(tx *bolt.Tx) error { total += tx.ID(); return nil }))
			require.NoError(t, db.Close())
		}
		return total
	}
	few, many := commits(12), commits(36)
	t.Log(few, many)
	require.Less(t, many, few*7/2)
}
