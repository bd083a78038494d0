package images

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/platforms"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
)

// parallelRequests is how many layers are asked for their index at a time.
const parallelRequests = 16

// OpenOptions chooses among a source's layers. A layer is named by its number
// in [Inspect], by its digest or a prefix of that, or by the stage that ends in it.
type OpenOptions struct {
	// Platform chooses an index's image; empty means this machine's.
	Platform string
	// Top is the layer that the chain ends in. Empty selects the longest chain, of a cache's last build.
	Top string
	// Alone leaves out the layers below Top.
	Alone bool
	// Mount makes [MeasureUsage] count a cache mount instead of the layers. See [OpenMount].
	Mount    string
	Progress *Progress
}

// Chain says which of a source's layers a tree shows.
type Chain struct {
	// Layers has their numbers, lowest first.
	Layers []int `json:"layers"`
	// Step names the step that made the top layer, if that is known.
	Step string `json:"step,omitempty"`
	// OtherChains counts the other layers that have no layer above them, such as the ends of other stages.
	OtherChains int `json:"otherChains"`
}

func describeChain(all []layer, steps []InspectedStep, chain []layer) Chain {
	described, isEnd := Chain{Layers: []int{}}, make([]bool, len(all))
	for i, l := range all {
		isEnd[i] = l.isOfStep()
	}
	for _, l := range all {
		if l.Parent != -1 {
			isEnd[l.Parent] = false
		}
	}
	for _, l := range chain {
		described.Layers, described.Step = append(described.Layers, l.number), nameOfLayer(steps, l.number)
		isEnd[l.number-1] = false
	}
	described.OtherChains = len(slices.DeleteFunc(isEnd, func(is bool) bool { return !is }))
	return described
}

// Root is the merged filesystem of a source.
type Root struct {
	Tree   *fs.Tree
	Chain  Chain
	layers []openedLayer
}

// Close ends the requests and closes the files behind the tree.
func (r *Root) Close() (err error) {
	for _, layer := range r.layers {
		err = errors.Join(err, layer.close())
	}
	return err
}

// Open fetches the indexes of a chain of layers. File contents come later, through
// cache. A layer without a usable index is downloaded, into a temporary file.
func Open(ctx context.Context, source string, cache *fetch.Cache, options OpenOptions) (*Root, error) {
	if options.Top == "" { // with Top, keep every platform so that layer numbers match Inspect's
		options.Platform = cmp.Or(options.Platform, platforms.DefaultString())
	}
	listed, err := list(ctx, source, options.Platform)
	if err != nil {
		return nil, err
	}
	steps := stepsOf(listed)
	chain, err := chooseChain(listed, steps, options)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", listed.name, err)
	}
	root := &Root{Chain: describeChain(listed.layers, steps, chain), layers: make([]openedLayer, len(chain))}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelRequests)
	for i, l := range chain {
		group.Go(func() (err error) {
			root.layers[i].Layer, err = fs.OpenLayer(ctx, l.name, l.source, l.index, cache)
			if l.needsDownload(err) {
				root.layers[i], err = l.download(ctx, cache, options.Progress)
			}
			return err
		})
	}
	err = group.Wait()
	if err == nil {
		layers := make([]*fs.Layer, len(chain))
		for i, opened := range root.layers {
			layers[i] = opened.Layer
		}
		root.Tree, err = fs.Merge(layers)
	}
	if err != nil {
		return nil, errors.Join(err, root.Close())
	}
	return root, nil
}

// needsDownload reports whether a layer whose index failed to open with err can be read whole instead.
// Like a build, ignore a corrupt index if the blob matches its digest.
func (l layer) needsDownload(err error) bool {
	return errors.Is(err, index.ErrUnsupported) || errors.Is(err, index.ErrCorrupt) && l.Digest != ""
}

func chooseChain(source contents, steps []InspectedStep, options OpenOptions) (chain []layer, err error) {
	all := source.layers
	if options.Top == "" {
		isLatest := source.latestLayers()
		for top := range all {
			if candidate := chainUpTo(all, top); len(candidate) > len(chain) && all[top].isOfStep() && isLatest(top) {
				chain = candidate
			}
		}
		return chain, nil
	}
	top, err := findLayer(all, options.Top)
	var found *InspectedStep
	for i, step := range steps { // a stage comes first, because a name such as "db" also matches digests
		isNamed := strings.EqualFold(step.Stage, options.Top) || strings.EqualFold(step.StageName(), options.Top)
		if isNamed && (found == nil || found.Job == step.Job) {
			found, top = &steps[i], step.Top-1 // the stage's last step wins, in the latest job that has it
		}
	}
	if top < 0 {
		return nil, err
	}
	if options.Alone {
		return all[top : top+1], nil
	}
	return chainUpTo(all, top), nil
}

func chainUpTo(all []layer, top int) (chain []layer) {
	for i := top; i != -1; i = all[i].Parent {
		chain = append(chain, all[i])
	}
	slices.Reverse(chain)
	return chain
}

func findLayer(all []layer, name string) (int, error) {
	const shortestPrefix = 6
	if number, err := strconv.Atoi(name); err == nil && len(name) < shortestPrefix {
		if number < 1 || number > len(all) {
			return -1, fmt.Errorf("there is no layer %d: they are numbered from 1 to %d", number, len(all))
		}
		return number - 1, nil
	}
	found, prefix := -1, strings.TrimPrefix(strings.ToLower(name), "sha256:")
	for i, l := range all {
		switch {
		case l.Digest == "" || !strings.HasPrefix(l.Digest.Encoded(), prefix):
		case found == -1:
			found = i
		case all[found].Digest != l.Digest:
			return -1, fmt.Errorf("the digests of layers %d and %d both start with %q", found+1, i+1, name)
		}
	}
	if found == -1 {
		return -1, fmt.Errorf("there is no layer %q: `lazylayerd inspect` lists the layers and the stages", name)
	}
	return found, nil
}
