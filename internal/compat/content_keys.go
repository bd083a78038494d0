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
	"github.com/opencontainers/go-digest"
	fstypes "github.com/tonistiigi/fsutil/types"
	"golang.org/x/sys/unix"
)

const contentHashKey = "buildkit.contenthash.v0"

// FileDigests is a listing of files. If it includes a directory, it must include everything below that directory.
type FileDigests struct{ records contenthash.CacheRecords }

// NewFileHash returns BuildKit's hash for a file without extended attributes. The caller must write the file's contents
// to it.
func NewFileHash(mode fs.FileMode, uid, gid uint32, size int64, target string) (hash.Hash, error) {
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

// Store merges the listing into BuildKit's saved digests for a finalized record.
func (d *FileDigests) Store(record cache.RefMetadata) error {
	storingDigests.Lock()
	defer storingDigests.Unlock()
	var known contenthash.CacheRecords
	if encoded, missing := record.GetExternal(contentHashKey); missing == nil {
		if err := known.UnmarshalVT(encoded); err != nil {
			return err
		}
	}
	// The last entry for a path wins, so put the entries without a digest first.
	var all contenthash.CacheRecords
	for _, hasDigest := range []bool{false, true} {
		for _, paths := range [][]*contenthash.CacheRecordWithPath{known.Paths, d.records.Paths} {
			for _, p := range paths {
				if (p.Record.Digest != "") == hasDigest {
					all.Paths = append(all.Paths, p)
				}
			}
		}
	}
	encoded, err := all.MarshalVT()
	if err == nil {
		err = record.SetExternal(contentHashKey, encoded)
	}
	contenthash.ClearCacheContext(record)
	return err
}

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
