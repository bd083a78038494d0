package fetch

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"time"
)

const (
	packSuffix    = ".pack"
	recordsSuffix = ".records"
	recordSize    = sha256.Size + 8 + 4
	// maxEncodedSize keeps a damaged record from costing memory.
	maxEncodedSize = 40 << 20
)

// pack is an append-only file of chunks, beside a file of records that place
// them. One file per chunk would cost as much as extracting the layer.
//
// Nothing is synced: a torn write fails its check like any other damage.
type pack struct {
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

func createPack(dir string) (*pack, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil { // it may have been deleted under us
		return nil, err
	}
	data, err := os.CreateTemp(dir, fmt.Sprintf("%016x-*%s", time.Now().UnixNano(), packSuffix))
	if err != nil {
		return nil, err
	}
	p := &pack{data: data}
	if p.recordFile, err = os.OpenFile(data.Name()+recordsSuffix, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		p.remove()
		return nil, err
	}
	return p, nil
}

// openPack adds the pack's chunks to places.
func openPack(path string, places map[[sha256.Size]byte]place) (*pack, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	data, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	p := &pack{data: data, size: info.Size()}
	records, _ := os.ReadFile(path + recordsSuffix) // without them, the pack just waits for eviction
	for record := range slices.Chunk(records[:len(records)-len(records)%recordSize], recordSize) {
		fields := record[sha256.Size:]
		if size := binary.LittleEndian.Uint32(fields[8:]); size <= maxEncodedSize {
			places[[sha256.Size]byte(record)] = place{p, int64(binary.LittleEndian.Uint64(fields)), size}
		}
	}
	return p, nil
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
