package exporter

// Everything that we add to a cache is optional. Registries limit a manifest's size and its references, buckets have
// policies and quotas, and importers read no more than 1 MiB.

import (
	"errors"
	"net/http"
	"slices"
	"syscall"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// lostBlobs is the error of an attempt that can succeed without these blobs.
type lostBlobs map[digest.Digest]error

func (lostBlobs) Error() string { return "some blobs cannot be written" }

// requiredBlobError is the failure of a step's layer, which no smaller plan avoids.
type requiredBlobError struct{ error }

func (e requiredBlobError) Unwrap() error { return e.error }

// isRefusal reports whether a smaller plan might avoid an error. A passing fault is no reason to leave anything out.
func isRefusal(err error) bool {
	status := ranges.StatusOf(err)
	isRefused := status >= http.StatusBadRequest && status != http.StatusUnauthorized && !ranges.IsTemporaryStatus(status)
	return errors.Is(err, backend.ErrTooLarge) || isRefused && !errors.As(err, new(requiredBlobError))
}

// mayBeTooLarge reports whether a server may have refused a blob for its size. A proxy that does so without reading the
// body can close the connection before its answer is read.
func mayBeTooLarge(err error) bool {
	return ranges.StatusOf(err) == http.StatusRequestEntityTooLarge || errors.Is(err, syscall.EPIPE) ||
		errors.Is(err, syscall.ECONNRESET)
}

// writeWhatFits writes as much of a plan as the store accepts, and returns what it has written last.
//
// It leaves out one part after another until an attempt succeeds. A refusal rarely says what is wrong, so it then tries to
// put back each earlier part. A refused attempt leaves the stored cache as it was.
func writeWhatFits(whole plan, write func(plan) error) (plan, error) {
	attempt := func(p plan) (plan, error) {
		for {
			err := write(p)
			lost, ok := errors.AsType[lostBlobs](err)
			if !ok {
				return p, err
			}
			p = p.withoutBlobs(lost)
		}
	}
	current, err := attempt(whole)
	cuts := 0
	for ; isRefusal(err) && cuts < len(whole.optional); cuts++ {
		current, err = attempt(current.without(whole.optional[cuts], err))
	}
	if err != nil || cuts == 0 {
		return current, err
	}
	for _, earlier := range slices.Backward(whole.optional[:cuts-1]) {
		larger, err := attempt(current.with(earlier))
		if err == nil {
			current = larger
		} else if !isRefusal(err) {
			break
		}
	}
	return current, nil
}
