package exporter

import (
	"bytes"
	"cmp"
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
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// uploader writes the plans of one export to its target. It remembers each answer, so that no attempt repeats a request
// that an earlier one has settled.
type uploader struct {
	target backend.Target
	opener
	locations *locations.Table
	// blobsUntil is set after a failed build. The export then does without the blobs that it cannot send by that time.
	blobsUntil time.Time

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
	// isNew is set for a config with the time of this build, which the store cannot have yet.
	isNew bool
}

func (x *Exporter) newUploader(target backend.Target) *uploader {
	return &uploader{
		target: target, opener: opener{x.Blobs.IsStored, x.ScratchDir}, locations: x.Locations,
		refused: map[digest.Digest]error{}, streamSlots: semaphore.NewWeighted(parallelStreams),
	}
}

func (u *uploader) stateOf(blob digest.Digest) *blobState {
	state, _ := u.blobs.LoadOrStore(blob, &blobState{lock: semaphore.NewWeighted(1)})
	return state
}

// write makes one attempt at a plan: the blobs first, and the manifest last.
func (u *uploader) write(ctx context.Context, p plan, d *destination) error {
	listing, err := p.listing(ctx)
	if err != nil {
		return err
	}
	documents, err := u.target.Encode(ctx, listing)
	if errors.Is(err, backend.ErrNoLayers) {
		return progress.OneOff(ctx, "skipping cache export for empty result")(nil)
	} else if err != nil {
		return err
	}
	manifest := documents.Manifest
	if refusal := u.refused[manifest.Digest]; refusal != nil {
		return refusal
	}
	if err := u.sendAll(ctx, p, listing.Blobs, documents.Config); err != nil {
		return err
	}
	err = d.commit(ctx, listing, manifest)
	if isRefusal(err) && u.trustedSince.IsZero() { // a blob that was taken to be there may have been garbage collected
		u.trustedSince = time.Now()
		before := u.sent.Load()
		if err := u.sendAll(ctx, p, listing.Blobs, documents.Config); err != nil {
			return err
		} else if u.sent.Load() > before {
			return d.commit(ctx, listing, manifest)
		}
	}
	if isRefusal(err) {
		u.refused[manifest.Digest] = err
	}
	return err
}

// sendAll uploads the blobs that the store lacks. It returns [lostBlobs] if the plan can do without those that failed.
func (u *uploader) sendAll(ctx context.Context, p plan, layers v1.DescriptorProvider, config backend.Document) error {
	// A failure cancels only the uploads that have not started, because an aborted upload can make its key unusable.
	group, queue := errgroup.WithContext(ctx)
	if config.Text != nil {
		blob := v1.DescriptorProviderPair{Descriptor: config.Descriptor, Provider: madeBlob{bytes.NewReader(config.Text)}}
		state := u.stateOf(config.Digest)
		state.isNew = p.summary != nil && !p.isUnchanged && state.found.Load() == nil
		group.Go(func() error { return u.send(ctx, queue, blob, false) })
	}
	var mu sync.Mutex
	lost, parts := lostBlobs{}, p.partsOfBlobs()
	for blob, listed := range layers {
		of, isPlanned := parts[blob]
		_, isOwn := p.own[blob]
		isOwn = isOwn && u.blobsUntil.IsZero()                                                 // a failed build must not lose a held blob for lack of time to ask for it
		isOthers := listed.Provider == nil || isPlanned && !isOwn && p.held[blob].Digest != "" // a layer, or a part of a mount
		if isOthers && u.trustedSince.IsZero() {
			continue
		}
		group.Go(func() error {
			var err error
			switch {
			case isOthers:
				err = u.find(ctx, queue, listed.Descriptor)
			case isPlanned && !u.blobsUntil.IsZero():
				limited, cancel := context.WithDeadline(queue, u.blobsUntil)
				defer cancel()
				err = u.send(limited, limited, listed, false)
			default:
				err = u.send(ctx, queue, listed, false)
			}
			wasEvicted := u.target.EvictsBlobs && ranges.IsRefusal(err)
			switch {
			case err == nil || queue.Err() != nil:
				return err
			case errors.Is(err, errGone):
			case !isPlanned || isOthers:
				return err
			case of == required && !wasEvicted && u.blobsUntil.IsZero():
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

var errGone = errors.New("the cache has lost it")

// find returns errGone if the store lacks a blob of another build.
func (u *uploader) find(ctx, queue context.Context, desc ocispec.Descriptor) error {
	if u.isKnownToBeThere(desc.Digest, false) {
		return nil
	} else if err := u.target.Slots.Acquire(queue, 1); err != nil {
		return err
	}
	defer u.target.Slots.Release(1)
	if isThere, err := u.target.Has(ctx, desc); err != nil || !isThere {
		return cmp.Or(err, errGone)
	}
	u.stateOf(desc.Digest).found.Store(new(time.Now()))
	return nil
}

// send uploads a blob unless the store has it. It stops waiting for its turn when queue ends.
func (u *uploader) send(ctx, queue context.Context, blob v1.DescriptorProviderPair, isEarly bool) error {
	desc, state := blob.Descriptor, u.stateOf(blob.Descriptor.Digest)
	if u.isKnownToBeThere(desc.Digest, isEarly) {
		return nil
	}
	u.streams.await(queue, desc.Digest)
	if !isEarly && u.target.Registry != "" {
		blob.Descriptor = u.withSources(queue, desc)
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
	var isThere bool
	var err error
	if !state.isNew {
		isThere, err = u.target.Has(ctx, desc)
	}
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
