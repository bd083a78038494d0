package fetch

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"os"
	"slices"
	"time"
)

const (
	packSuffix    = ".pack"
	recordsSuffix = ".records"
	recordSize    = sha256.Size + 8 + 4 + 4
)

// pack is an append-only file of chunks, beside a file of records that place
// them. One file per chunk would cost as much as extracting the layer.
//
// Nothing is synced: a torn write fails its checksum like any other damage.
type pack struct {
	data       *os.File
	recordFile *os.File // nil in a pack that another process wrote

	// Guarded by Cache.mu.
	size, records int64
	closed        bool
}

// place is where a chunk is stored.
type place struct {
	pack     *pack
	offset   int64
	size     uint32
	checksum uint32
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
		places[[sha256.Size]byte(record)] = place{
			pack:     p,
			offset:   int64(binary.LittleEndian.Uint64(fields)),
			size:     binary.LittleEndian.Uint32(fields[8:]),
			checksum: binary.LittleEndian.Uint32(fields[12:]),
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

func (at *place) write(record int64, sum [sha256.Size]byte, data []byte) error {
	at.checksum = checksum(sum, data)
	if _, err := at.pack.data.WriteAt(data, at.offset); err != nil {
		return err
	}
	encoded := binary.LittleEndian.AppendUint64(sum[:], uint64(at.offset))
	encoded = binary.LittleEndian.AppendUint32(encoded, at.size)
	encoded = binary.LittleEndian.AppendUint32(encoded, at.checksum)
	_, err := at.pack.recordFile.WriteAt(encoded, record*recordSize)
	return err
}

func (at *place) read(sum [sha256.Size]byte, dest []byte) bool {
	_, err := at.pack.data.ReadAt(dest, at.offset)
	return err == nil && checksum(sum, dest) == at.checksum
}

// checksum finds damage to bytes that were verified on their way in, at a
// small fraction of SHA-256's cost. It covers the digest too, so that a damaged
// record cannot pass one chunk off as another.
func checksum(sum [sha256.Size]byte, data []byte) uint32 {
	table := crc32.MakeTable(crc32.Castagnoli)
	return crc32.Update(crc32.Checksum(sum[:], table), table, data)
}
