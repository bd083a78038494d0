package stores

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/continuity"
	"github.com/gofrs/flock"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

const stagingPrefix = ".lazylayer-"

// stage returns the directory for new blobs. It refuses to create a layout in a directory that holds other files.
func (l *Layout) stage() (string, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.staging != "" {
		return l.staging, nil
	}
	files, err := os.ReadDir(l.dir)
	if errors.Is(err, os.ErrNotExist) {
		err = os.Mkdir(l.dir, 0o777)
		l.created = err == nil
	} else if slices.ContainsFunc(files, func(f os.DirEntry) bool { return !strings.HasPrefix(f.Name(), stagingPrefix) }) {
		_, err = l.readIndex()
	}
	if err == nil {
		l.staging, err = os.MkdirTemp(l.dir, stagingPrefix)
	}
	if err != nil {
		return "", fmt.Errorf("cannot write %s: %w", l, err)
	}
	return l.staging, nil
}

// Put implements [Store].
func (l *Layout) Put(_ context.Context, desc ocispec.Descriptor, open func() (io.ReadCloser, error)) error {
	staging, err := l.stage()
	if err != nil {
		return err
	}
	staged := blobPath(staging, desc.Digest)
	for _, path := range []string{staged, blobPath(l.dir, desc.Digest)} {
		if info, err := os.Stat(path); err == nil && info.Size() == desc.Size {
			return nil
		}
	}
	body, err := open()
	if err != nil {
		return err
	}
	defer body.Close()
	file, err := os.CreateTemp(staging, "")
	if err != nil {
		return err
	}
	_, err = io.Copy(file, Verified(body, desc))
	if err := errors.Join(err, file.Chmod(0o644), file.Sync(), file.Close()); err != nil {
		return fmt.Errorf("writing %s to %s: %w", desc.Digest, l, err)
	}
	return move(file.Name(), staged)
}

func move(from, to string) error {
	if err := os.MkdirAll(filepath.Dir(to), 0o777); err != nil {
		return err
	}
	return os.Rename(from, to)
}

// Tag implements [Store].
func (l *Layout) Tag(ctx context.Context, desc ocispec.Descriptor, manifest []byte) error {
	if err := l.Put(ctx, desc, Reopener(bytes.NewReader(manifest), desc.Size)); err != nil {
		return err
	}
	indexPath := filepath.Join(l.dir, ocispec.ImageIndexFile)
	lock := flock.New(indexPath + ".lock") // the same lock that buildctl uses
	if err := lock.Lock(); err != nil {
		return err
	}
	defer lock.Close()
	defer os.Remove(lock.Path())
	index, err := l.readIndex()
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	l.retag(&index, desc)
	text, err := json.Marshal(index)
	if err != nil {
		return err
	}
	if err := l.moveStagedBlobs(); err != nil {
		return err
	}
	marker := fmt.Appendf(nil, `{"imageLayoutVersion":%q}`, ocispec.ImageLayoutVersion)
	if err := continuity.AtomicWriteFile(filepath.Join(l.dir, ocispec.ImageLayoutFile), marker, 0o644); err != nil {
		return err
	}
	l.created = false
	return continuity.AtomicWriteFile(indexPath, text, 0o644)
}

// retag points the tag at desc. If an entry already has the tag, its annotations, such as the image name, are kept.
func (l *Layout) retag(index *ocispec.Index, desc ocispec.Descriptor) {
	index.SchemaVersion, index.MediaType = 2, ocispec.MediaTypeImageIndex
	tag, found := cmp.Or(l.Name, DefaultTag), false
	for i := range index.Manifests {
		if old := &index.Manifests[i]; tagOf(*old) == tag || old.Annotations[images.AnnotationImageName] == tag {
			*old, found = ocispec.Descriptor{
				MediaType: desc.MediaType, Digest: desc.Digest, Size: desc.Size,
				Annotations: old.Annotations, Platform: desc.Platform,
			}, true
		}
	}
	if !found {
		desc.Annotations = map[string]string{ocispec.AnnotationRefName: tag}
		index.Manifests = append(index.Manifests, desc)
	}
}

func (l *Layout) moveStagedBlobs() error {
	return filepath.WalkDir(l.staging, func(path string, file os.DirEntry, err error) error {
		if err != nil || file.IsDir() {
			return err
		}
		name, err := filepath.Rel(l.staging, path) // WalkDir cleans its paths, so "./cache" is no prefix of them
		if err != nil {
			return err
		}
		return move(path, filepath.Join(l.dir, name))
	})
}

// Close implements [Store].
func (l *Layout) Close() error {
	if l.created {
		return os.RemoveAll(l.dir)
	}
	return os.RemoveAll(l.staging)
}
