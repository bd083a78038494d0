package sequences

// This file describes a build's output as text. It leaves out times, and also digests, because they depend on times.

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	containerdcompression "github.com/containerd/containerd/v2/pkg/archive/compression"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// contents describes an output. The fields other than files are set only for images.
type contents struct {
	files, layers, inlineCache, provenance []string
	// layerSteps names the step that made each layer. The name is empty for a base image's layer.
	layerSteps []string
}

func listTar(archive io.Reader) (lines []string, err error) {
	for reader := tar.NewReader(archive); ; {
		h, err := reader.Next()
		if errors.Is(err, io.EOF) {
			return lines, nil
		} else if err != nil {
			return nil, err
		}
		content, err := io.ReadAll(reader)
		if err != nil {
			return nil, err
		}
		lines = append(lines, fmt.Sprintf("%s type %c mode %o owner %d:%d link %q %s", h.Name, h.Typeflag, h.Mode, h.Uid, h.Gid, h.Linkname, describeContent(content)))
	}
}

func describeContent(content []byte) string {
	if len(content) > 60 {
		return fmt.Sprintf("%d bytes %.19s", len(content), digest.FromBytes(content))
	}
	return fmt.Sprintf("%q", content)
}

// listDirectory omits owners, because the files of a type=local output belong to the client's user.
func listDirectory(dir string) (lines []string, err error) {
	err = filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		var content []byte
		var target string
		switch info.Mode().Type() {
		case 0:
			content, err = os.ReadFile(path)
		case fs.ModeSymlink:
			target, err = os.Readlink(path)
		}
		lines = append(lines, fmt.Sprintf("%s %s link %q %s", strings.TrimPrefix(path, dir), info.Mode(), target, describeContent(content)))
		return err
	})
	return lines, err
}

type blobReader func(digest.Digest) ([]byte, error)

func (read blobReader) decode(blob digest.Digest, document any) error {
	text, err := read(blob)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, document)
}

func (w *world) registryBlobs(blob digest.Digest) ([]byte, error) {
	if err := blob.Validate(); err != nil {
		return nil, err
	}
	return os.ReadFile(w.registry.BlobPath(blob))
}

func (w *world) describeOCIArchive(archive io.Reader, root digest.Digest) (contents, error) {
	blobs := map[string][]byte{}
	for reader := tar.NewReader(archive); ; {
		h, err := reader.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return contents{}, err
		}
		if blobs["sha256:"+path.Base(h.Name)], err = io.ReadAll(reader); err != nil {
			return contents{}, err
		}
	}
	return w.describeImage(func(blob digest.Digest) ([]byte, error) {
		if data := blobs[blob.String()]; digest.FromBytes(data) == blob {
			return data, nil
		}
		return nil, fmt.Errorf("blob %s is missing from the archive, or damaged", blob)
	}, root)
}

// describeImage describes an image. root is a manifest, or an index of one image and its attestations.
func (w *world) describeImage(read blobReader, root digest.Digest) (c contents, err error) {
	var image, attestations harness.Manifest
	if err := read.decode(root, &image); err != nil {
		return c, err
	}
	if listed := image.Manifests; len(listed) > 0 {
		if len(listed) != 2 {
			return c, fmt.Errorf("the index has %d manifests", len(listed))
		}
		if err := errors.Join(read.decode(listed[0].Digest, &image), read.decode(listed[1].Digest, &attestations)); err != nil {
			return c, err
		}
	}
	var config struct {
		RootFS      ocispec.RootFS `json:"rootfs"`
		InlineCache []byte         `json:"moby.buildkit.cache.v0"`
	}
	if err := read.decode(image.Config.Digest, &config); err != nil {
		return c, err
	}
	var diffIDs []digest.Digest
	for i, layer := range image.Layers {
		listing, err := w.listLayer(read, layer.Digest)
		if err != nil {
			return c, fmt.Errorf("layer %d: %w", i, err)
		}
		diffIDs, c.layerSteps = append(diffIDs, listing.diffID), append(c.layerSteps, listing.step())
		for _, line := range listing.files {
			c.files = append(c.files, fmt.Sprintf("layer %d: %s", i, line))
		}
		c.layers = append(c.layers, strings.TrimSpace(fmt.Sprintf("layer %d: %s holding %s %s", i, layer.MediaType, listing.format, w.bases[layer.Digest])))
	}
	if !slices.Equal(diffIDs, config.RootFS.DiffIDs) {
		return c, fmt.Errorf("the layers have the diff IDs %v, but the config says %v", diffIDs, config.RootFS.DiffIDs)
	}
	if c.inlineCache, err = describeInlineCache(config.InlineCache); err != nil {
		return c, err
	}
	for _, statement := range attestations.Layers {
		lines, err := describeProvenance(read, statement.Digest, image.Layers)
		if err != nil {
			return c, err
		}
		c.provenance = append(c.provenance, lines...)
	}
	return c, nil
}

type layerListing struct {
	diffID digest.Digest
	// format is what the blob's first bytes say, whatever its media type claims.
	format compression
	files  []string
}

// ownPath matches the path that only one step creates.
var ownPath = regexp.MustCompile(`(?m)^(?:out/|copy-)(s\d+\.\d+)`)

// step names the step that made the layer, or nothing for a base image's layer.
func (l layerListing) step() string {
	if match := ownPath.FindStringSubmatch(strings.Join(l.files, "\n")); match != nil {
		return match[1]
	}
	return ""
}

func (w *world) listLayer(read blobReader, blob digest.Digest) (listing layerListing, err error) {
	data, err := read(blob)
	if err != nil {
		return listing, err
	}
	if known, ok := w.listings.Load(blob); ok {
		return known.(layerListing), nil
	}
	stream, err := containerdcompression.DecompressStream(bytes.NewReader(data))
	if err != nil {
		return listing, err
	}
	defer stream.Close()
	archive, err := io.ReadAll(stream)
	if err != nil {
		return listing, err
	}
	formats := map[containerdcompression.Compression]compression{
		containerdcompression.Uncompressed: uncompressed, containerdcompression.Gzip: gzipped, containerdcompression.Zstd: plainZstd,
	}
	listing = layerListing{diffID: digest.FromBytes(archive), format: formats[stream.GetCompression()]}
	if listing.files, err = listTar(bytes.NewReader(archive)); err == nil {
		w.listings.Store(blob, listing)
	}
	return listing, err
}

// describeInlineCache names each record by its digest, which is the same on every daemon.
func describeInlineCache(text []byte) (lines []string, err error) {
	if len(text) == 0 {
		return nil, nil
	}
	var records []cachetypes.CacheRecord
	if err := json.Unmarshal(text, &records); err != nil {
		return nil, err
	}
	for _, record := range records {
		for _, r := range record.Results {
			lines = append(lines, fmt.Sprintf("layers up to %d are a result of record %.19s", r.LayerIndex, record.Digest))
		}
		for _, r := range record.ChainedResults {
			lines = append(lines, fmt.Sprintf("layers %v are a result of record %.19s", r.LayerIndexes, record.Digest))
		}
	}
	return lines, nil
}

var layerPosition = regexp.MustCompile(`(\d+)(:|]? are a result)`)

// layerIn returns the position of the layer that a line of contents.layers describes, or that of the last layer in a
// line of contents.inlineCache.
func layerIn(line string) int {
	position, _ := strconv.Atoi(layerPosition.FindStringSubmatch(line)[1]) // the pattern has only digits
	return position
}

// describeProvenance returns a line for each chain of layers in the provenance, with the positions of those layers in
// the image.
func describeProvenance(read blobReader, blob digest.Digest, image []ocispec.Descriptor) (lines []string, err error) {
	var statement struct {
		Predicate struct {
			RunDetails struct {
				Metadata struct {
					BuildKit struct {
						Layers map[string][][]ocispec.Descriptor
					} `json:"buildkit_metadata"`
				}
			}
		}
	}
	if err := read.decode(blob, &statement); err != nil {
		return nil, err
	}
	for step, chains := range statement.Predicate.RunDetails.Metadata.BuildKit.Layers {
		for _, chain := range chains {
			line := step + " has the image's layers"
			for _, layer := range chain {
				if i := slices.IndexFunc(image, func(l ocispec.Descriptor) bool { return l.Digest == layer.Digest }); i >= 0 {
					line += fmt.Sprint(" ", i)
				} else {
					line += " (other)"
				}
			}
			lines = append(lines, line)
		}
	}
	return lines, nil
}
