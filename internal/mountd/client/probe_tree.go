package client

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The probe's two layers, and what an overlay of them must show once "two" is added to dir/appended. An entry is a
// directory with a final slash, a symlink as NAME->TARGET, or a file as NAME=CONTENT.
var (
	probeBottom = []string{"dir/", "dir/appended=one", "dir/deleted=", "dir/lower=lower", "opaque/", "opaque/hidden="}
	probeTop    = []string{"dir/", "dir/.wh.deleted=", "link->dir/lower", "opaque/", "opaque/.wh..wh..opq=", "opaque/upper=upper"}
	probeMerged = []string{"dir/", "dir/appended=onetwo", "dir/lower=lower", "link->dir/lower", "opaque/", "opaque/upper=upper"}
)

func tarOf(entries []string) []byte {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, entry := range entries {
		name, content, _ := strings.Cut(entry, "=")
		header := &tar.Header{Name: name, Size: int64(len(content)), Mode: 0o755} // the writer knows a directory by its slash
		if name, target, isLink := strings.Cut(entry, "->"); isLink {
			header.Typeflag, header.Name, header.Linkname = tar.TypeSymlink, name, target
		}
		_ = writer.WriteHeader(header) // writing these headers to a buffer cannot fail
		_, _ = writer.Write([]byte(content))
	}
	_ = writer.Close()
	return archive.Bytes()
}

// checkProbeTree does what steps do: it changes a lower file, lists directories, and reads.
func checkProbeTree(root string) error {
	file, err := os.OpenFile(filepath.Join(root, "dir/appended"), os.O_WRONLY|os.O_APPEND, 0)
	if err == nil {
		_, err = file.WriteString("two")
		err = errors.Join(err, file.Close())
	}
	if err != nil {
		return fmt.Errorf("changing a file of a test layer: %w", err)
	}
	found, err := listTree(os.DirFS(root))
	if err != nil {
		return fmt.Errorf("reading a test layer: %w", err)
	}
	if !slices.Equal(found, probeMerged) {
		return fmt.Errorf("two test layers show %v, and not %v", found, probeMerged)
	}
	return nil
}

func listTree(tree fs.FS) (found []string, err error) {
	err = fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		switch entry.Type() {
		case fs.ModeDir:
			found = append(found, name+"/")
		case fs.ModeSymlink:
			target, err := fs.ReadLink(tree, name)
			found = append(found, name+"->"+target)
			return err
		case 0:
			content, err := fs.ReadFile(tree, name)
			found = append(found, name+"="+string(content))
			return err
		default: // a whiteout that shows
			found = append(found, name)
		}
		return nil
	})
	return found, err
}
