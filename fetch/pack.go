package fetch

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	packSuffix    = ".pack"
	recordsSuffix = ".records"
	recordSize    = sha256.Size + 8 + 4
	// maxEncodedSize keeps a damaged record from causing a huge allocation.
	maxEncodedSize = 40 << 20
)

// pack is an append-only file of chunks, with a second file of records that give each chunk's position. One
// file per chunk would cost as much as extracting the layer.
//
// Nothing is synced, because a torn write fails verification like any other damage.
type pack struct {
	owner      owner
	data       *os.File
	recordFile *os.File // nil in a pack that another process wrote

	// Guarded by Cache.mu.
	size, records int64
	closed        bool
}

// place is where a chunk is stored.
type place struct {
	pack   *pack
	offset int64
	size   uint32
}

// owner identifies a blob in the file names of the blob's packs.
type owner string

func ownerOf(name string) owner {
	sum := sha256.Sum256([]byte(name))
	return owner(fmt.Sprintf(".%x", sum[:8]))
}

func ownerOfPack(path string) owner { return owner(filepath.Ext(strings.TrimSuffix(path, packSuffix))) }

func (p *pack) diskSize() int64 { return p.size + p.records*recordSize }

func createPack(dir string, blob owner) (*pack, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil { // the directory may have been deleted since the cache was opened
		return nil, err
	}
	data, err := os.CreateTemp(dir, fmt.Sprintf("%016x-*%s%s", time.Now().UnixNano(), blob, packSuffix))
	if err != nil {
		return nil, err
	}
	p := &pack{owner: blob, data: data}
	if p.recordFile, err = os.OpenFile(data.Name()+recordsSuffix, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		p.remove()
		return nil, err
	}
	return p, nil
}

// openPack opens an existing pack and adds its chunks to places.
func openPack(path string, places map[[sha256.Size]byte]place) (*pack, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	data, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	p := &pack{owner: ownerOfPack(path), data: data, size: info.Size()}
	records := readRecords(path + recordsSuffix)
	p.records = int64(len(records) / recordSize)
	for record := range slices.Chunk(records[:p.records*recordSize], recordSize) {
		fields := record[sha256.Size:]
		if size := binary.LittleEndian.Uint32(fields[8:]); size <= maxEncodedSize {
			places[[sha256.Size]byte(record)] = place{p, int64(binary.LittleEndian.Uint64(fields)), size}
		}
	}
	return p, nil
}

// readRecords returns as many records as it can read, and ignores errors. A pack without records is unused
// until it is evicted.
func readRecords(path string) []byte {
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	records, _ := io.ReadAll(io.LimitReader(file, 2*maxRecords/packsPerCache*recordSize))
	return records
}

func (p *pack) close() {
	p.closed = true
	_ = p.data.Close()
	if p.recordFile != nil {
		_ = p.recordFile.Close()
	}
}

func (p *pack) remove() {
	p.close()
	_ = os.Remove(p.data.Name() + recordsSuffix)
	_ = os.Remove(p.data.Name())
}

func (p *pack) write(offset, record int64, chunks []Chunk, encoded []byte) error {
	if _, err := p.data.WriteAt(encoded, offset); err != nil {
		return err
	}
	records := make([]byte, 0, len(chunks)*recordSize)
	for _, chunk := range chunks {
		records = binary.LittleEndian.AppendUint64(append(records, chunk.SHA256[:]...), uint64(offset))
		records = binary.LittleEndian.AppendUint32(records, uint32(chunk.BlobLength))
		offset += chunk.BlobLength
	}
	_, err := p.recordFile.WriteAt(records, record*recordSize)
	return err
}
