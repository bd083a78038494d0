package exporter

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/moby/buildkit/util/progress"
	"github.com/moby/buildkit/util/resolver/retryhandler"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// uploader writes the plans of one export to its target. It remembers each answer, so that no attempt repeats a request
// that an earlier one has settled.
type uploader struct {
	target backend.Target
	opener

	blobs   syncmap.Map[digest.Digest, *blobState]
	refused map[digest.Digest]error // by manifest
	// sent counts the blobs that have been uploaded.
	sent atomic.Int32
	// trustedSince is set once a manifest has been refused. A blob that was found before then is asked for again.
	trustedSince time.Time

	streamSlots  *semaphore.Weighted
	streams      uploadsInProgress
	streamsBreak atomic.Bool
}

// blobState is locked while its blob is being sent, so that an early upload and the export never both send it.
type blobState struct {
	lock    *semaphore.Weighted
	found   atomic.Pointer[time.Time]
	refusal error
}

func newUploader(target backend.Target, sources opener) *uploader {
	return &uploader{
		target: target, opener: sources, refused: map[digest.Digest]error{}, streamSlots: semaphore.NewWeighted(parallelStreams),
	}
}

func (u *uploader) stateOf(blob digest.Digest) *blobState {
	state, _ := u.blobs.LoadOrStore(blob, &blobState{lock: semaphore.NewWeighted(1)})
	return state
}

// write makes one attempt at a plan: the blobs first, and the manifest last. It returns the manifest's descriptor.
func (u *uploader) write(ctx context.Context, p plan) (ocispec.Descriptor, error) {
	listing, err := p.listing(ctx)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	documents, err := u.target.Encode(ctx, listing)
	if errors.Is(err, backend.ErrNoLayers) {
		return ocispec.Descriptor{}, progress.OneOff(ctx, "skipping cache export for empty result")(nil)
	} else if err != nil {
		return ocispec.Descriptor{}, err
	}
	manifest := documents.Manifest
	if refusal := u.refused[manifest.Digest]; refusal != nil {
		return ocispec.Descriptor{}, refusal
	}
	if err := u.sendAll(ctx, p, listing.Blobs, documents.Config); err != nil {
		return ocispec.Descriptor{}, err
	}
	commit := func() error {
		return withProgress(ctx, "cache manifest", manifest.Digest, func() error {
			return u.target.Commit(ctx, listing, manifest)
		})
	}
	err = commit()
	if isRefusal(err) && u.trustedSince.IsZero() { // a blob that was taken to be there may have been garbage collected
		u.trustedSince = time.Now()
		before := u.sent.Load()
		if err := u.sendAll(ctx, p, listing.Blobs, documents.Config); err != nil {
			return ocispec.Descriptor{}, err
		} else if u.sent.Load() > before {
			return manifest.Descriptor, commit()
		}
	}
	if isRefusal(err) {
		u.refused[manifest.Digest] = err
	}
	return manifest.Descriptor, err
}

// sendAll uploads the blobs that the store lacks. It returns [lostBlobs] if the plan can do without those that failed.
func (u *uploader) sendAll(ctx context.Context, p plan, layers v1.DescriptorProvider, config backend.Document) error {
	// A failure cancels only the uploads that have not started, because an aborted upload can make its key unusable.
	group, queue := errgroup.WithContext(ctx)
	if config.Text != nil {
		blob := v1.DescriptorProviderPair{Descriptor: config.Descriptor, Provider: madeBlob{bytes.NewReader(config.Text)}}
		group.Go(func() error { return u.send(ctx, queue, blob, false) })
	}
	var mu sync.Mutex
	lost := lostBlobs{}
	for blob, listed := range layers {
		group.Go(func() error {
			err := u.send(ctx, queue, listed, false)
			if err == nil || queue.Err() != nil {
				return err
			}
			of, isPlanned := p.partOf(blob)
			wasEvicted := u.target.EvictsBlobs && ranges.IsRefusal(err)
			if !isPlanned {
				return err
			} else if of == required && !wasEvicted {
				return requiredBlobError{err}
			}
			mu.Lock()
			defer mu.Unlock()
			lost[blob] = err
			return nil
		})
	}
	if err := group.Wait(); err != nil || len(lost) == 0 {
		return err
	}
	return lost
}

// send uploads a blob unless the store has it. It stops waiting for its turn when queue ends.
func (u *uploader) send(ctx, queue context.Context, blob v1.DescriptorProviderPair, isEarly bool) error {
	desc, state := blob.Descriptor, u.stateOf(blob.Descriptor.Digest)
	u.streams.await(queue, desc.Digest)
	if !isEarly && u.target.Registry != "" {
		blob.Descriptor = u.asPushed(queue, desc)
	}
	if err := state.lock.Acquire(queue, 1); err != nil {
		return err
	}
	defer state.lock.Release(1)
	if state.refusal != nil || u.isKnownToBeThere(desc.Digest, isEarly) {
		return state.refusal
	}
	kind := "config"
	if !manifests.IsCacheConfig(desc) { // the config is small, and must not wait for large layers
		kind = "layer"
		if err := u.target.Slots.Acquire(queue, 1); err != nil {
			return err
		}
		defer u.target.Slots.Release(1)
	}
	isThere, err := u.target.Has(ctx, desc)
	if err != nil {
		return fmt.Errorf("writing %s %s: %w", kind, desc.Digest, err)
	} else if !isThere {
		err = withProgress(ctx, kind, desc.Digest, func() error { return u.put(ctx, blob, isEarly) })
	}
	// After these two statuses, a later upload can succeed: another job held the key, or the upload's session expired.
	status := ranges.StatusOf(err)
	if err == nil {
		state.found.Store(new(time.Now()))
	} else if isRefusal(err) && status != http.StatusConflict && status != http.StatusNotFound {
		state.refusal = err
	}
	return err
}

func (u *uploader) isKnownToBeThere(blob digest.Digest, isEarly bool) bool {
	var since time.Time
	if !isEarly { // only the export may read the field
		since = u.trustedSince
	}
	if found := u.stateOf(blob).found.Load(); found != nil && found.After(since) && time.Since(*found) < backend.TrustedFor {
		return true
	}
	return since.IsZero() && u.target.JustServed != nil && u.target.JustServed(blob)
}

// put starts again, as stock does, if one of BuildKit's own providers fails. Our reads have already had their retries.
func (u *uploader) put(ctx context.Context, blob v1.DescriptorProviderPair, isEarly bool) error {
	isProvidersFault := func(err error) bool { return layer.ErrorIn(err) != nil && !errors.As(err, new(*ranges.Failure)) }
	_, err := retryhandler.WithRetryIf(ctx, nil, func(ctx context.Context) (any, error) {
		return nil, u.putOnce(ctx, blob, isEarly)
	}, isProvidersFault)
	return err
}

func (u *uploader) putOnce(ctx context.Context, blob v1.DescriptorProviderPair, isEarly bool) error {
	var opened *source
	open := func() (_ *io.SectionReader, err error) {
		opened, err = u.open(ctx, blob, !u.target.ChecksDigests)
		return io.NewSectionReader(opened, 0, blob.Descriptor.Size), err
	}
	err := u.target.Put(ctx, backend.Upload{Descriptor: blob.Descriptor, Open: open, IsEarly: isEarly})
	if opened != nil {
		if readErr := opened.close(); readErr != nil && err != nil {
			return readErr
		}
	}
	if isRefusal(err) && !ranges.IsRefusal(err) {
		if isThere, _ := u.target.Has(ctx, blob.Descriptor); isThere { // another job has uploaded it first
			return nil
		}
	} else if err == nil {
		u.sent.Add(1)
	}
	return err
}

func withProgress(ctx context.Context, kind string, blob digest.Digest, send func() error) error {
	action := fmt.Sprintf("writing %s %s", kind, blob)
	done := progress.OneOff(ctx, action)
	if err := send(); err != nil {
		return done(fmt.Errorf("%s: %w", action, err))
	}
	return done(nil)
}
