package unpack

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/pkg/archive"
	"github.com/moby/sys/userns"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
	// maxSkeletonSize limits a skeleton's memory use, which allows about 100,000 directories.
	maxSkeletonSize = 32 << 20
	headerSize      = 256
)

// staged is a layer that was unpacked as if nothing were below it.
type staged struct {
	dir string
	tar ocispec.Descriptor
	// skeleton holds the entries that may depend on the layers below. Their names are clean and absolute.
	skeleton     []tar.Header
	skeletonSize int
	directories  map[string]*directory
	anyImplied   bool
}

type directory struct {
	listed bool
	// hasPlaceholder is set for a directory without a tar entry of its own, once the skeleton has a placeholder file in
	// it.
	hasPlaceholder bool
	// needsLowerLayers is set if the directory depends on the layers below, because it contains a whiteout or an implied
	// directory at any depth.
	needsLowerLayers bool
}

func stage(ctx context.Context, layer io.Reader, dir string) (*staged, error) {
	s := &staged{dir: dir, directories: map[string]*directory{"/": {listed: true}}}
	hashed := &hashingReader{Reader: layer, digester: digest.Canonical.Digester()}
	_, err := archive.Apply(ctx, dir, hashed, archive.WithFilter(func(header *tar.Header) (bool, error) {
		stages, err := s.route(header)
		if err == nil && s.skeletonSize > maxSkeletonSize {
			err = errors.New("the layer has too many directories")
		}
		if err != nil {
			return false, fmt.Errorf("%.200q: %w", header.Name, err)
		}
		return stages, nil
	}))
	if err == nil {
		_, err = io.Copy(io.Discard, hashed)
	}
	s.tar = ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayer, Digest: hashed.digester.Digest(), Size: hashed.size}
	return s, err
}

type hashingReader struct {
	io.Reader
	digester digest.Digester
	size     int64
}

func (r *hashingReader) Read(dest []byte) (int, error) {
	n, err := r.Reader.Read(dest)
	r.digester.Hash().Write(dest[:n])
	r.size += int64(n)
	return n, err
}

// route decides whether an entry goes to the staging directory, the skeleton or both. It rejects a tar whose result
// would depend on the order in which the two are applied.
func (s *staged) route(header *tar.Header) (stages bool, err error) {
	name := path.Clean("/" + header.Name)
	isDevice := header.Typeflag == tar.TypeBlock || header.Typeflag == tar.TypeChar
	if name == "/" || isDevice && userns.RunningInUserNS() {
		return false, nil // as containerd does
	}
	if header.Typeflag == tar.TypeXGlobalHeader {
		return false, errors.New("it is a global header")
	}
	parentName, base := path.Dir(name), path.Base(name)
	parent, err := s.parent(parentName)
	if err != nil {
		return false, err
	}
	switch known := s.directories[name]; {
	case base == opaqueMarker && s.anyImplied:
		return false, errors.New("it may remove directories that the tar implies")
	case strings.HasPrefix(base, whiteoutPrefix):
		if base != opaqueMarker && s.has(path.Join(parentName, base[len(whiteoutPrefix):])) {
			return false, errors.New("it removes an entry of its own layer")
		}
		s.needLowerLayers(parentName)
		s.addFile(header, name)
		return false, nil
	case header.Typeflag == tar.TypeDir:
		if known == nil && s.has(name) || known != nil && !known.listed {
			return false, errors.New("it comes after other entries of that name")
		}
		if known == nil {
			s.directories[name] = &directory{listed: true}
		}
		s.add(*header, name)
	case known != nil:
		return false, errors.New("it replaces a directory of its own layer")
	case header.Typeflag == tar.TypeLink && s.mayBeBelow(header.Linkname):
		return false, errors.New("it may link to a lower layer")
	case !parent.listed && !parent.hasPlaceholder:
		parent.hasPlaceholder = true
		s.addFile(header, name)
	}
	return true, nil
}

// parent returns a directory, and creates it if the tar only implies it. The lower layers may have any kind of file
// at that path, which commit checks later.
func (s *staged) parent(name string) (*directory, error) {
	if known := s.directories[name]; known != nil {
		return known, nil
	}
	if _, err := s.parent(path.Dir(name)); err != nil {
		return nil, err
	}
	// This cannot follow a symlink: no parent in the path is one, and Mkdir does not follow the last element.
	if err := os.Mkdir(filepath.Join(s.dir, name), 0o755); err != nil {
		return nil, errors.Join(errors.New("it lies under a file or a symlink"), errors.Unwrap(err))
	}
	s.directories[name], s.anyImplied = &directory{}, true
	s.needLowerLayers(name)
	return s.directories[name], nil
}

// mayBeBelow reports whether a hard link's target may be outside the staged directories.
func (s *staged) mayBeBelow(target string) bool {
	return s.directories[path.Dir(path.Clean("/"+target))] == nil || strings.Contains(target, "..")
}

// needLowerLayers marks a directory and its ancestors.
func (s *staged) needLowerLayers(name string) {
	for ; !s.directories[name].needsLowerLayers; name = path.Dir(name) {
		s.directories[name].needsLowerLayers = true
	}
}

func (s *staged) has(name string) bool {
	_, err := os.Lstat(filepath.Join(s.dir, name))
	return err == nil
}

// addFile adds an empty file to the skeleton: either a whiteout, or a placeholder that the real file will replace.
func (s *staged) addFile(header *tar.Header, name string) {
	s.add(tar.Header{Typeflag: tar.TypeReg, Uid: header.Uid, Gid: header.Gid}, name)
}

func (s *staged) add(header tar.Header, name string) {
	header.Name, header.Format, header.Size = name, tar.FormatPAX, 0
	s.skeleton, s.skeletonSize = append(s.skeleton, header), s.skeletonSize+headerSize+len(name)
	for key, value := range header.PAXRecords {
		s.skeletonSize += len(key) + len(value)
	}
}
