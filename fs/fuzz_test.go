package fs_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
)

// tarOfLines builds a tar from one line per entry: the type flag, the name, and for a link ">" and the target.
func tarOfLines(text string) []byte {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for line := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == '\n' }) {
		name, link, _ := strings.Cut(line[1:], ">")
		_ = writer.WriteHeader(&tar.Header{Typeflag: line[0], Name: name, Linkname: link}) // skip what tar cannot encode
	}
	return archive.Bytes()
}

// FuzzTree checks that every stack of layers is either rejected or gives a tree with only valid file names.
func FuzzTree(f *testing.F) {
	f.Add("5d\n0d/f\n2l>d\n1h>d/f\n\n0l/g\n0d/.wh.f\n0d/.wh..wh..opq\n2loop>loop\n\n0../x/./y\n1d/h>/h\n6p")
	scratch := filepath.Join(f.TempDir(), "layer.tar")
	f.Fuzz(func(t *testing.T, text string) {
		var tree *fs.Tree
		var layers []*fs.Layer
		for lines := range strings.SplitSeq(text, "\n\n") {
			file, err := os.Create(scratch)
			require.NoError(t, err)
			defer file.Close()
			layer, err := fs.StreamLayer("the-layer", bytes.NewReader(tarOfLines(lines)), "", file)
			if err != nil {
				return
			}
			if tree, err = fs.Stack(tree, layer); err != nil {
				require.ErrorIs(t, err, index.ErrUnsupported)
				return
			}
			layers = append(layers, layer)
			requirePlainNames(t, tree, "/")
		}
		if merged, err := fs.Merge(layers); !errors.Is(err, index.ErrUnsupported) {
			require.NoError(t, err)
			requirePlainNames(t, merged, "/")
		}
	})
}

func requirePlainNames(t *testing.T, tree *fs.Tree, dir string) {
	files, err := tree.List(dir)
	require.NoError(t, err)
	for _, file := range files {
		require.NotContains(t, []string{"", ".", ".."}, file.Name)
		require.False(t, strings.ContainsAny(file.Name, "/\x00") || len(file.Name) > unix.NAME_MAX, "%q", file.Name)
		if content, err := tree.Open(dir + file.Name); err == nil {
			_, err = io.ReadAll(content)
			require.NoError(t, err)
		}
		if file.Mode&unix.S_IFMT == unix.S_IFDIR {
			requirePlainNames(t, tree, dir+file.Name+"/")
		}
	}
}
