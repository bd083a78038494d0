package compat

// BuildKit keeps, with each record, the digests of the files that steps have copied or mounted from it. If a path is
// not listed there yet, BuildKit lists the path's whole parent directory. It hashes each file that is listed without a
// digest. See TestAssumeAContentKeyComesFromRecordsThatAreGiven.

import (
	"hash"
	"io/fs"
	"strings"
	"sync"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/contenthash"
	"github.com/moby/buildkit/identity"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	fstypes "github.com/tonistiigi/fsutil/types"
	"golang.org/x/sys/unix"
)

const contentHashKey = "buildkit.contenthash.v0"

// FileDigests is a listing of files.
type FileDigests struct{ records contenthash.CacheRecords }

// NewFileHash returns BuildKit's hash for a file without extended attributes, whose mode is as in stat(2). The caller must
// write the file's contents to it.
func NewFileHash(statMode, uid, gid uint32, size int64, target string) (hash.Hash, error) {
	mode := FileModeOf(statMode)
	if mode&fs.ModeSymlink != 0 {
		mode |= fs.ModePerm
	}
	return contenthash.NewFromStat(&fstypes.Stat{Mode: uint32(mode), Uid: uid, Gid: gid, Size: size, Linkname: target})
}

// Add adds a file to the listing. path must be absolute, and sum may be empty.
func (d *FileDigests) Add(path string, mode fs.FileMode, target string, sum digest.Digest) {
	key := strings.ReplaceAll(strings.TrimSuffix(path, "/"), "/", "\x00")
	record := &contenthash.CacheRecord{Type: contenthash.CacheRecordTypeFile, Digest: sum.String()}
	switch {
	case mode&fs.ModeSymlink != 0:
		record.Type, record.Linkname = contenthash.CacheRecordTypeSymlink, target
	case mode.IsDir():
		dir := &contenthash.CacheRecord{Type: contenthash.CacheRecordTypeDir}
		d.records.Paths = append(d.records.Paths, &contenthash.CacheRecordWithPath{Path: key, Record: dir})
		record.Type, key = contenthash.CacheRecordTypeDirHeader, key+"\x00"
	}
	d.records.Paths = append(d.records.Paths, &contenthash.CacheRecordWithPath{Path: key, Record: record})
}

var storingDigests sync.Mutex

// Store merges the listing into BuildKit's saved digests for a finalized record. If the listing has a directory, it must
// have everything below it.
func (d *FileDigests) Store(record cache.RefMetadata) error {
	storingDigests.Lock()
	defer storingDigests.Unlock()
	var known contenthash.CacheRecords
	if encoded, missing := record.GetExternal(contentHashKey); missing == nil {
		if err := known.UnmarshalVT(encoded); err != nil {
			return err
		}
	}
	known.Paths = append(known.Paths, d.records.Paths...)
	encoded, err := encodeRecords(known.Paths)
	if err == nil {
		err = record.SetExternal(contentHashKey, encoded)
	}
	contenthash.ClearCacheContext(record)
	return err
}

func encodeRecords(paths []*contenthash.CacheRecordWithPath) ([]byte, error) {
	// The last entry for a path wins, so put the entries without a digest first.
	var all contenthash.CacheRecords
	for _, hasDigest := range []bool{false, true} {
		for _, p := range paths {
			if (p.Record.Digest != "") == hasDigest {
				all.Paths = append(all.Paths, p)
			}
		}
	}
	return all.MarshalVT()
}

// Use calls hash with a copy of a step's input for which BuildKit knows only this listing, and saves nothing. The listing
// may then have directories without all their files, if it has all that hash selects.
func (d *FileDigests) Use(input solver.Result, hash func(solver.Result) (digest.Digest, error)) (digest.Digest, error) {
	encoded, err := encodeRecords(d.records.Paths)
	if err != nil {
		return "", err
	}
	listed := listedRef{RefOfResult(input), identity.NewID(), encoded}
	defer contenthash.ClearCacheContext(listed)
	return hash(WithRef(input, listed))
}

type listedRef struct {
	cache.ImmutableRef
	id      string
	records []byte
}

func (r listedRef) ID() string                               { return r.id }
func (listedRef) GetEqualMutable() (cache.RefMetadata, bool) { return nil, false }
func (r listedRef) GetExternal(string) ([]byte, error)       { return r.records, nil }
func (listedRef) SetExternal(string, []byte) error           { return nil }

// FileModeOf converts the mode of a regular file, a directory or a symlink from the form of stat(2).
func FileModeOf(mode uint32) fs.FileMode {
	result := fs.FileMode(mode) & fs.ModePerm
	for _, bit := range [...]struct {
		isSet bool
		mode  fs.FileMode
	}{
		{mode&unix.S_IFMT == unix.S_IFDIR, fs.ModeDir}, {mode&unix.S_IFMT == unix.S_IFLNK, fs.ModeSymlink},
		{mode&unix.S_ISUID != 0, fs.ModeSetuid}, {mode&unix.S_ISGID != 0, fs.ModeSetgid}, {mode&unix.S_ISVTX != 0, fs.ModeSticky},
	} {
		if bit.isSet {
			result |= bit.mode
		}
	}
	return result
}
