package measure

import (
	"encoding/xml"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"sync"
	"time"
)

// blockStorage is a minimal server for Azure's block blobs. It replaces Azurite, which would take too much CPU away
// from the timed build.
type blockStorage struct {
	dir, address string

	mu    sync.Mutex
	blobs map[string]*blockBlob
}

const blocksPath = "/account/caches/"

// SignedURL implements harness.GitHubStorage. The URL has no signature, because no build here runs long enough for
// one to expire.
func (s *blockStorage) SignedURL(blob string, _ bool, _ time.Time) (string, error) {
	return "http://" + s.address + blocksPath + blob, nil
}

// Size implements harness.GitHubStorage.
func (s *blockStorage) Size(blob string) (int64, error) {
	content, ok := s.content(blob)
	if !ok {
		return 0, os.ErrNotExist
	}
	return content.size(), nil
}

// Remove implements harness.GitHubStorage.
func (s *blockStorage) Remove(blob string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.blobs, blob)
	return os.Remove(filepath.Join(s.dir, blob))
}

// blockBlob stores a blob's blocks in one file, in the order in which they arrived.
type blockBlob struct {
	file      *os.File
	end       int64
	staged    map[string]*io.SectionReader
	committed blocks
}

type blocks []*io.SectionReader

func (all blocks) size() (total int64) {
	for _, block := range all {
		total += block.Size()
	}
	return total
}

// ReadAt stops at the end of a block.
func (all blocks) ReadAt(dest []byte, offset int64) (int, error) {
	for _, block := range all {
		if offset < block.Size() {
			return block.ReadAt(dest[:min(int64(len(dest)), block.Size()-offset)], offset)
		}
		offset -= block.Size()
	}
	return 0, io.EOF
}

func (s *blockStorage) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Ms-Request-Id", "1")
	if r.Method == http.MethodPut {
		if err := s.put(r); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		} else {
			w.WriteHeader(http.StatusCreated)
		}
		return
	}
	content, ok := s.content(path.Base(r.URL.Path))
	if !ok {
		http.NotFound(w, r)
		return
	}
	if wanted := r.Header.Get("X-Ms-Range"); wanted != "" {
		r.Header.Set("Range", wanted)
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(w, r, "", time.Time{}, io.NewSectionReader(content, 0, content.size()))
}

func (s *blockStorage) content(name string) (blocks, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if blob := s.blobs[name]; blob != nil {
		return blob.committed, true
	}
	return nil, false
}

func (s *blockStorage) put(r *http.Request) error {
	name, kind := path.Base(r.URL.Path), r.URL.Query().Get("comp")
	blob, offset, err := s.reserve(name, r.ContentLength)
	if err != nil {
		return err
	}
	var list struct {
		IDs []string `xml:"Latest"`
	}
	if kind == "blocklist" {
		err = xml.NewDecoder(r.Body).Decode(&list)
	} else {
		_, err = io.Copy(io.NewOffsetWriter(blob.file, offset), r.Body)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch block := io.NewSectionReader(blob.file, offset, r.ContentLength); kind {
	case "block":
		blob.staged[r.URL.Query().Get("blockid")] = block
	case "blocklist":
		for _, id := range list.IDs {
			blob.committed = append(blob.committed, blob.staged[id])
		}
	default:
		blob.committed = blocks{block}
	}
	return err
}

func (s *blockStorage) reserve(name string, size int64) (_ *blockBlob, offset int64, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.blobs[name] == nil {
		file, err := os.Create(filepath.Join(s.dir, name))
		if err != nil {
			return nil, 0, err
		}
		s.blobs[name] = &blockBlob{file: file, staged: map[string]*io.SectionReader{}}
	}
	blob := s.blobs[name]
	blob.end += size
	return blob, blob.end - size, nil
}
