package server

import (
	"archive/tar"
	"context"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

func (srv *server) mountStored(ctx context.Context, request protocol.StoredMountRequest) error {
	described := request.Stored.Layers()
	packs := make([]*openLayer, len(described))
	for i, l := range described {
		packs[i] = srv.layers.layer(ctx, l)
	}
	root, err := request.Stored.Tree(request.Listing)
	if err != nil {
		return err
	}
	byBlob := map[digest.Digest]*fs.Layer{}
	var parts []*opening
	for _, pack := range packs {
		if err := pack.wait(ctx); err != nil {
			return layer.Classify(pack.key.Blob, err)
		}
		byBlob[pack.key.Blob], parts = pack.Layer, append(parts, &pack.opening)
		pack.used.Store(true)
	}
	tree, err := compose(root, byBlob)
	if err != nil {
		return err
	}
	return srv.serve(request.Dir, tree, func(cause error) *layer.Error { return layer.Classify("", cause) }, parts...)
}

func compose(root *storedmount.File, packs map[digest.Digest]*fs.Layer) (*fs.Tree, error) {
	return fs.Compose(func(yield func(index.Entry, fs.Content) bool) {
		firstNames := map[uint32]string{}
		for path, file := range root.All() {
			entry := file.Entry
			entry.Name = path
			if first, ok := firstNames[file.Link]; ok {
				entry.Type, entry.LinkName = tar.TypeLink, first
			} else if file.Link != 0 {
				firstNames[file.Link] = path
			}
			if !yield(entry, fs.Content{Layer: packs[file.Place.Pack], Entry: file.Place.Number}) {
				return
			}
		}
	})
}
