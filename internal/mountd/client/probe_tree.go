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

// probeEntry is a directory if its name ends in a slash, a symlink if it has a target, and else a file.
type probeEntry struct{ name, content, target string }

// The probe's two layers, and what an overlay of them must show once a line is added to dir/appended.
var (
	probeBottom = []probeEntry{
		{name: "dir/"}, {name: "dir/appended", content: "one\n"}, {name: "dir/deleted"}, {name: "dir/lower", content: "lower"},
		{name: "opaque/"}, {name: "opaque/hidden"},
	}
	probeTop = []probeEntry{
		{name: "dir/"}, {name: "dir/.wh.deleted"}, {name: "link", target: "dir/lower"},
		{name: "opaque/"}, {name: "opaque/.wh..wh..opq"}, {name: "opaque/upper", content: "upper"},
	}
	probeMerged = []probeEntry{
		{name: "dir/"}, {name: "dir/appended", content: "one\ntwo\n"}, {name: "dir/lower", content: "lower"}, {name: "link", target: "dir/lower"},
		{name: "opaque/"}, {name: "opaque/upper", content: "upper"},
	}
)

func (e probeEntry) String() string {
	switch {
	case e.target != "":
		return e.name + "->" + e.target
	case e.content != "":
		return fmt.Sprintf("%s=%q", e.name, e.content)
	}
	return e.name
}

func probeTar(entries []probeEntry) []byte {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, e := range entries {
		header := &tar.Header{Typeflag: tar.TypeReg, Name: e.name, Linkname: e.target, Size: int64(len(e.content)), Mode: 0o755}
		if strings.HasSuffix(e.name, "/") {
			header.Typeflag = tar.TypeDir
		} else if e.target != "" {
			header.Typeflag = tar.TypeSymlink
		}
		_ = writer.WriteHeader(header) // writing these headers to a buffer cannot fail
		_, _ = writer.Write([]byte(e.content))
	}
	_ = writer.Close()
	return archive.Bytes()
}

// checkProbeTree does what steps do: it changes a lower file, lists directories, and reads.
func checkProbeTree(root string) error {
	file, err := os.OpenFile(filepath.Join(root, "dir/appended"), os.O_WRONLY|os.O_APPEND, 0)
	if err == nil {
		_, err = file.WriteString("two\n")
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

func listTree(tree fs.FS) (found []probeEntry, err error) {
	err = fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		e := probeEntry{name: name}
		switch entry.Type() {
		case fs.ModeDir:
			e.name += "/"
		case fs.ModeSymlink:
			e.target, err = fs.ReadLink(tree, name)
		case 0:
			var content []byte
			content, err = fs.ReadFile(tree, name)
			e.content = string(content)
		}
		found = append(found, e)
		return err
	})
	return found, err
}
