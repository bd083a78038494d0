package images

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/stores"
)

// ErrNoRanges means that a registry sends a whole blob when it is asked for a part.
var ErrNoRanges = errors.New("the registry ignores Range headers")

// CheckRanges asks a registry for the first byte of one layer of an image or a cache.
func CheckRanges(ctx context.Context, location string) error {
	name, err := reference.ParseDockerRef(location)
	if err != nil {
		return fmt.Errorf("%q is no registry reference: %w", location, err)
	}
	hosts := stores.Hosts(nil)
	layers, err := stores.Layers(ctx, stores.NewRepository(hosts, name), nil)
	if err != nil {
		return err
	}
	if len(layers) == 0 {
		return fmt.Errorf("%s has no layer to ask for", name)
	}
	var partial atomic.Bool
	watched := func(domain string) ([]docker.RegistryHost, error) {
		found, err := hosts(domain)
		found = slices.Clone(found)
		for i, host := range found {
			found[i].Client = &http.Client{Transport: rangeWatcher{host.Client.Transport, &partial}}
		}
		return found, err
	}
	if err := fetch.Probe(ctx, fetch.NewClient(1).Registry(watched, name, layers[0].Digest), 1); err != nil {
		return err
	}
	if !partial.Load() {
		return ErrNoRanges
	}
	return nil
}

type rangeWatcher struct {
	http.RoundTripper
	partial *atomic.Bool
}

func (w rangeWatcher) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := w.RoundTripper.RoundTrip(request)
	w.partial.Store(err == nil && response.StatusCode == http.StatusPartialContent)
	return response, err
}
