package fs_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"testing/fstest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
)

// Merge two layers into an image's root, and read from it. [fs.Mount] would serve the same tree.
func Example() {
	dir, err := os.MkdirTemp("", "chunks")
	if err != nil {
		log.Panic(err)
	}
	defer os.RemoveAll(dir)
	cache, err := fetch.OpenCache(dir, 0)
	if err != nil {
		log.Panic(err)
	}
	defer cache.Close()

	base := layerInMemory("base", cache, fstest.MapFS{"etc/motd": {Data: []byte("hello\n")}, "etc/old": {}})
	defer base.Close()
	top := layerInMemory("top", cache, fstest.MapFS{"etc/.wh.old": {}, "etc/new": {}})
	defer top.Close()
	root, err := fs.Merge([]*fs.Layer{base, top})
	if err != nil {
		log.Panic(err)
	}

	files, err := root.List("/etc")
	if err != nil {
		log.Panic(err)
	}
	for _, file := range files {
		fmt.Println(file.Name, file.Size)
	}
	motd, err := root.Open("/etc/motd") // only this file's chunk is fetched
	if err != nil {
		log.Panic(err)
	}
	if _, err := io.Copy(os.Stdout, motd); err != nil {
		log.Panic(err)
	}
	// Output:
	// motd 6
	// new 0
	// hello
}

// layerInMemory opens a layer whose blob is in memory. For a blob in a registry, use [fetch.Client.Registry].
func layerInMemory(name string, cache *fetch.Cache, files fstest.MapFS) *fs.Layer {
	var archive, blob bytes.Buffer
	writer := tar.NewWriter(&archive)
	if err := errors.Join(writer.AddFS(files), writer.Close()); err != nil {
		log.Panic(err)
	}
	ref, err := index.Write(&blob, &archive, index.DefaultLevel)
	if err != nil {
		log.Panic(err)
	}
	layer, err := fs.OpenLayer(context.Background(), name, fetch.File(bytes.NewReader(blob.Bytes())), ref, cache)
	if err != nil {
		log.Panic(err)
	}
	return layer
}
