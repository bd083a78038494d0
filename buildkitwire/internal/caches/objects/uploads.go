package objects

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

const (
	parallelBlobs = 16
	// TrustedFor is how long a blob is assumed to still exist after it was found. The time is short because a full
	// cache evicts blobs even during a build.
	TrustedFor = time.Minute
)

// uploads sends the blobs of one export that the store lacks.
type uploads struct {
	store      Store
	reader     *blobs.Reader
	scratchDir string

	turns *semaphore.Weighted
	blobs syncmap.Map[digest.Digest, *upload]
}

// upload is the state of one blob. Its lock keeps an early upload and the export from sending the blob concurrently.
type upload struct {
	lock  *semaphore.Weighted
	found time.Time
}

func newUploads(store Store, reader *blobs.Reader, scratchDir string) *uploads {
	return &uploads{store: store, reader: reader, scratchDir: scratchDir, turns: semaphore.NewWeighted(parallelBlobs)}
}

// SendEarly implements compress.Sender. It waits until the blob is complete, because the object's name is the digest.
func (u *uploads) SendEarly(ctx context.Context, blob *compress.Blob) {
	go func() {
		desc, content, err := blob.AwaitWhole(ctx)
		if err != nil {
			return // the export reports it
		}
		err = u.unlessThere(ctx, ctx, desc.Digest, func() error { return u.store.WriteBlob(ctx, desc.Digest, content, false) })
		if err != nil && ctx.Err() == nil {
			bklog.G(ctx).Infof("a layer is left for the export to send: %v", err)
		}
	}()
}

// sendAll uploads the layers that the store lacks. It returns the lost layers, which are neither in the store nor
// still available from their source.
func (u *uploads) sendAll(ctx context.Context, layers v1.DescriptorProvider) (lost map[digest.Digest]error, _ error) {
	var mu sync.Mutex
	lost = map[digest.Digest]error{}
	// A failure cancels only the uploads that have not started, because an aborted upload can make its key unusable.
	group, queue := errgroup.WithContext(ctx)
	for blob, layer := range layers {
		group.Go(func() error {
			err := u.unlessThere(ctx, queue, blob, func() error { return progress.OneOff(ctx, "writing layer "+blob.String())(u.send(ctx, layer)) })
			// Errors for cache mount blobs go to the cache mount exporter, which handles them and reports the lost
			// mounts.
			if ranges.IsRefusal(err) && !manifests.IsOfCacheMount(layer.Descriptor) {
				mu.Lock()
				defer mu.Unlock()
				lost[blob], err = err, nil
			}
			return err
		})
	}
	return lost, group.Wait()
}

// unlessThere calls send unless the store already has the blob. It first waits for the blob's lock and for an upload
// slot, and gives up waiting when queue is cancelled.
func (u *uploads) unlessThere(ctx, queue context.Context, blob digest.Digest, send func() error) error {
	state, _ := u.blobs.LoadOrStore(blob, &upload{lock: semaphore.NewWeighted(1)})
	for _, turn := range []*semaphore.Weighted{state.lock, u.turns} {
		if err := turn.Acquire(queue, 1); err != nil {
			return err
		}
		defer turn.Release(1)
	}
	if time.Since(state.found) < TrustedFor {
		return nil
	}
	isThere, err := u.store.HasBlob(ctx, blob)
	if err == nil && !isThere {
		if err = send(); err != nil && ranges.StatusOf(err) != 0 && !ranges.IsTemporaryStatus(ranges.StatusOf(err)) {
			isThere, _ = u.store.HasBlob(ctx, blob) // another job may have uploaded it first
		}
	}
	if err == nil || isThere {
		state.found, err = time.Now(), nil
	}
	return err
}

// send uploads a layer. It makes sure that the bytes match their digest first, because no store checks that.
func (u *uploads) send(ctx context.Context, layer v1.DescriptorProviderPair) error {
	desc := layer.Descriptor
	source, err := layer.ReaderAt(ctx, desc)
	if err != nil {
		return err
	}
	defer source.Close()
	content := io.NewSectionReader(source, 0, desc.Size)
	if made, ok := source.(interface{ IsMadeHere() bool }); ok && made.IsMadeHere() || u.reader.IsStored(ctx, desc.Digest) {
		return u.store.WriteBlob(ctx, desc.Digest, content, true)
	}
	file, err := scratch.File(u.scratchDir)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := copyVerified(file, content, desc); err != nil {
		return fmt.Errorf("fetching layer %s for the export: %w", desc.Digest, err)
	}
	return u.store.WriteBlob(ctx, desc.Digest, io.NewSectionReader(file, 0, desc.Size), true)
}

func copyVerified(dest io.Writer, source io.Reader, desc ocispec.Descriptor) error {
	verifier := desc.Digest.Verifier()
	_, err := io.CopyBuffer(io.MultiWriter(dest, verifier), source, make([]byte, 1<<20))
	if err == nil && !verifier.Verified() {
		return errors.New("it does not match its digest")
	}
	return err
}
