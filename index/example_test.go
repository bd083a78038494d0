package index_test

import (
	"archive/tar"
	"bytes"
	"fmt"
	"log"
	"testing/fstest"

	"github.com/lazylayer/lazylayer/index"
)

// Compress a tar, and read one file back without decompressing the rest.
func Example() {
	var archive, blob bytes.Buffer
	files := tar.NewWriter(&archive)
	if err := files.AddFS(fstest.MapFS{"large": {Data: make([]byte, 1<<20)}, "motd": {Data: []byte("hello")}}); err != nil {
		log.Fatal(err)
	}
	if err := files.Close(); err != nil {
		log.Fatal(err)
	}
	// The Ref is stored in a manifest, and is all that a reader has to trust.
	ref, err := index.Write(&blob, &archive, index.DefaultLevel)
	if err != nil {
		log.Fatal(err)
	}

	opened, err := index.Open(bytes.NewReader(blob.Bytes()), ref)
	if err != nil {
		log.Fatal(err)
	}
	for _, entry := range opened.Entries {
		fmt.Printf("%s: %d bytes, chunks: %d\n", entry.Name, entry.Size, entry.EndChunk-entry.FirstChunk)
	}
	chunk := opened.Chunks[opened.Entries[1].FirstChunk]
	content, err := chunk.Decode(blob.Bytes()[chunk.BlobOffset:][:chunk.BlobLength], nil)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", content)
	// Output:
	// large: 1048576 bytes, chunks: 4
	// motd: 5 bytes, chunks: 1
	// hello
}
