package fs_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"sync/atomic"
	"testing"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff/apply"
	"github.com/containerd/containerd/v2/plugins/content/local"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// way is how a layer is served.
type way string

const (
	lazy     way = "lazy"
	complete way = "local"
	streamed way = "streamed"
	native   way = "native"
)

type servedLayer struct {
	entries entries
	format  format
	way     way
}

func lazily(layers ...entries) (stack []servedLayer) {
	for _, layer := range layers {
		stack = append(stack, servedLayer{layer, ours, lazy})
	}
	return stack
}

func (l servedLayer) String() string {
	text := fmt.Sprintf("%s, %s\n", l.format.name, l.way)
	for _, entry := range l.entries {
		text += fmt.Sprintf("  %c %.100q %.100q\n", entry.Typeflag, entry.Name, entry.Linkname)
	}
	return text
}

// open packs and opens the layer. It falls back to our format if the chosen tool cannot write the tar, and to a
// streamed layer if the index cannot describe the tar. It updates l to match.
func (l *servedLayer) open(t *testing.T) (*fs.Layer, []byte) {
	t.Helper()
	var packed bytes.Buffer
	tocDigest, err := l.format.pack(&packed, harness.Tar(l.entries...))
	if err != nil && l.format.name != ours.name {
		l.format = ours
		return l.open(t)
	}
	require.NoError(t, err)
	blob, ref := packed.Bytes(), index.Ref{TOCDigest: tocDigest, BlobSize: int64(packed.Len())}
	if l.way == lazy || l.way == complete {
		if _, err := index.OpenAny(bytes.NewReader(blob), ref); errors.Is(err, index.ErrUnsupported) {
			l.way = streamed
		}
	}
	if l.way == streamed || l.way == native {
		file, err := os.Create(filepath.Join(t.TempDir(), "layer.tar"))
		require.NoError(t, err)
		layer, err := fs.StreamLayer("the-layer", bytes.NewReader(blob), "", file)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, layer.Close()) })
		return layer, blob
	}
	source := &vanishingSource{Source: fetch.File(bytes.NewReader(blob))}
	layer := openLayer(t, source, ref)
	if l.way == complete {
		require.NoError(t, layer.Chunks().Complete(t.Context(), 0))
		source.gone.Store(true)
	}
	return layer, blob
}

type vanishingSource struct {
	fetch.Source
	gone atomic.Bool
}

func (s *vanishingSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	if s.gone.Load() {
		return nil, errors.New("the source has gone")
	}
	return s.Source.ReadRange(ctx, offset, length)
}

// extractWithContainerd applies a blob on top of lowers, as BuildKit does.
func extractWithContainerd(t *testing.T, lowers []string, mediaType string, blob []byte) (string, error) {
	t.Helper()
	logrus.SetOutput(io.Discard)
	store, err := local.NewStore(t.TempDir())
	require.NoError(t, err)
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(blob), Size: int64(len(blob))}
	require.NoError(t, content.WriteBlob(t.Context(), store, "layer", bytes.NewReader(blob), desc))
	upper := t.TempDir()
	require.NoError(t, os.Chmod(upper, 0o755))
	_, err = apply.NewFileSystemApplier(store).Apply(t.Context(), desc, overlayOf(t, lowers, upper))
	return upper, err
}

// comparison is one stack of layers, both extracted by containerd and mounted by this package. A declined layer
// is left out of both.
type comparison struct {
	extracted, mounted string
	compared           []servedLayer
	declined           []error
}

func mountBothWays(t *testing.T, stack ...servedLayer) (c comparison) {
	t.Helper()
	var tree *fs.Tree
	var mounted, extracted []string
	for _, described := range stack {
		layer, blob := described.open(t)
		next, err := fs.Stack(tree, layer)
		if err != nil {
			require.ErrorIs(t, err, index.ErrUnsupported)
			c.declined = append(c.declined, err)
			continue
		}
		c.compared = append(c.compared, described)
		dir, err := extractWithContainerd(t, extracted, described.format.mediaType, blob)
		require.NoError(t, err, "a layer was accepted that containerd refuses:\n%s", c.compared)
		extracted = append(extracted, dir)
		if described.way == native { // extract on top of the mounted layers, as the daemon does
			dir, err = extractWithContainerd(t, mounted, described.format.mediaType, blob)
			require.NoError(t, err, "%s", c.compared)
			next, err = fs.Extracted(tree, dir)
			require.NoError(t, err)
		} else {
			dir = serve(t, next, fs.MountOptions{HonorPrivileges: true})
		}
		tree, mounted = next, append(mounted, dir)
	}
	if tree != nil {
		c.extracted, c.mounted = containerRoot(t, extracted), containerRoot(t, mounted)
	}
	return c
}

// As root, containerd leaves whiteouts that hide nothing, and overlayfs may list them.
var strayWhiteout = regexp.MustCompile(`(?m)^.* is listed but missing\n`)

func requireSameAsExtracted(t *testing.T, stack ...servedLayer) comparison {
	t.Helper()
	c := mountBothWays(t, stack...)
	if len(c.compared) == 0 {
		return c
	}
	require.NoError(t, c.readAtRandom(t), "%s", c.compared)
	want, got := strayWhiteout.ReplaceAllString(dump(t, c.extracted), ""), dump(t, c.mounted)
	for _, layer := range c.compared {
		if layer.way == native {
			got = strayWhiteout.ReplaceAllString(got, "")
		}
	}
	require.Equal(t, want, got, "%s", c.compared)
	return c
}

// readAtRandom reads random parts of each file with several concurrent readers, while nothing is cached yet.
func (c comparison) readAtRandom(t *testing.T) error {
	var readers errgroup.Group
	var visit func(name string)
	visit = func(name string) {
		var stat unix.Stat_t
		_ = unix.Lstat(c.extracted+name, &stat) // a stray whiteout has no type
		switch stat.Mode & unix.S_IFMT {
		case unix.S_IFDIR:
			for _, child := range list(t, c.extracted+name) {
				visit(name + "/" + child)
			}
		case unix.S_IFREG:
			want, err := readFile(c.extracted + name)
			require.NoError(t, err)
			for seed := range uint64(min(1+len(want)/10_000, 4)) {
				readers.Go(func() error { return readPieces(c.mounted+name, want, rand.New(rand.NewPCG(seed, uint64(len(want))))) })
			}
		}
	}
	visit("")
	return readers.Wait()
}

func readPieces(path string, want []byte, random *rand.Rand) error {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("%q: %w", path, err)
	}
	defer unix.Close(fd)
	for range 4 {
		offset, piece := random.IntN(len(want)+1), make([]byte, 1+random.IntN(len(want)/2+1))
		n, err := unix.Pread(fd, piece, int64(offset))
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil || !bytes.Equal(piece[:n], want[offset:min(offset+len(piece), len(want))]) {
			return errors.Join(fmt.Errorf("%q differs at offset %d", path, offset), err)
		}
	}
	return nil
}
