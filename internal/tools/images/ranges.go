package images

import (
	"context"
	"fmt"

	"github.com/distribution/reference"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/oci/stores"
)

// CheckRanges asks a registry for the last byte of one layer of an image or a cache. The error wraps
// [fetch.ErrNoRanges] if the registry sends the whole blob.
func CheckRanges(ctx context.Context, location string) error {
	location, err := fromPipelineText(location)
	if err != nil {
		return err
	}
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
	return fetch.Probe(ctx, fetch.NewClient(1).StrictRegistry(hosts, name, layers[0].Digest), layers[0].Size)
}
