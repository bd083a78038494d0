package inputs

// docs/format.md describes this encoding.

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"slices"
)

const (
	version       = 1
	maxNameLength = 255
	// MaxEncodedSize is the most that a record can take.
	MaxEncodedSize = 64 << 20
)

// Encode returns the record's bytes, which are the same for equal records.
func (r *Record) Encode(rename Renamer) []byte {
	rename = rename.memoized()
	text := binary.AppendUvarint([]byte{version}, uint64(len(r.entries)))
	numbers, previous := map[Source]uint64{{}: 0}, uint64(0)
	for _, pathHash := range slices.Sorted(maps.Keys(r.entries)) {
		e := r.entries[pathHash]
		source := rename(e.source)
		number, isListed := numbers[source]
		if !isListed {
			number = uint64(len(numbers))
			numbers[source] = number
		}
		text = binary.AppendUvarint(binary.AppendUvarint(text, pathHash-previous), number<<1|min(e.content, 1))
		previous = pathHash
		if !isListed {
			text = appendName(appendName(appendName(text, source.Layer), source.Stack), source.Place)
		}
		if e.content != 0 {
			text = binary.AppendVarint(binary.LittleEndian.AppendUint64(text, e.content), e.time)
		}
	}
	return text
}

func appendName(text []byte, name string) []byte {
	return append(binary.AppendUvarint(text, uint64(len(name))), name...)
}

// Decode returns an empty record for text that is damaged or has another version. Every input then counts as changed.
func Decode(text []byte) *Record {
	d := decoder{text: bytes.NewReader(text)}
	if d.number(version) != version {
		return &Record{}
	}
	entries, sources, pathHash := map[uint64]entry{}, []Source{{}}, uint64(0)
	for left := d.number(maxEntries); left > 0 && d.err == nil; left-- {
		pathHash += d.number(1 << pathHashBits)
		flags := d.number(uint64(len(sources))<<1 | 1)
		if int(flags>>1) == len(sources) {
			sources = append(sources, Source{d.name(), d.name(), d.name()})
		}
		e := entry{source: sources[flags>>1]}
		if flags&1 != 0 {
			e.content, e.time = binary.LittleEndian.Uint64(d.bytes(8)), d.signed()
		}
		entries[pathHash] = e
	}
	if d.err != nil || d.text.Len() > 0 {
		return &Record{}
	}
	return &Record{entries}
}

// decoder remembers whether anything has failed, and returns harmless values if so.
type decoder struct {
	text *bytes.Reader
	err  error
}

func (d *decoder) number(limit uint64) uint64 {
	n, err := binary.ReadUvarint(d.text)
	if err != nil || n > limit {
		d.err = errors.New("a number is missing or past its limit")
		return 0
	}
	return n
}

func (d *decoder) signed() int64 {
	n, err := binary.ReadVarint(d.text)
	d.err = errors.Join(d.err, err)
	return n
}

func (d *decoder) bytes(length uint64) []byte {
	found := make([]byte, length)
	_, err := io.ReadFull(d.text, found)
	d.err = errors.Join(d.err, err)
	return found
}

func (d *decoder) name() string { return string(d.bytes(d.number(maxNameLength))) }
