package inputs

// docs/format.md describes this encoding.

import (
	"encoding/binary"
	"maps"
	"math"
	"slices"

	"github.com/lazylayer/lazylayer/internal/util/varints"
)

const (
	version       = 2
	maxNameLength = 255
	// MaxEncodedSize is the most that a record can take.
	MaxEncodedSize = 64 << 20
)

// Encode returns the record's bytes, which are the same for equal records.
func (r *Record) Encode(rename Renamer) []byte {
	rename = rename.memoized()
	text := []byte{version}
	for _, second := range r.doubted {
		text = binary.AppendVarint(text, second)
	}
	text = binary.AppendUvarint(text, uint64(len(r.commands)))
	for _, command := range r.commands {
		text = binary.AppendUvarint(text, uint64(command))
	}
	text = binary.AppendUvarint(text, uint64(len(r.entries)))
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
			text = binary.AppendVarint(text, e.overwritten)
		}
	}
	return text
}

func appendName(text []byte, name string) []byte {
	return append(binary.AppendUvarint(text, uint64(len(name))), name...)
}

// Decode returns an empty record for text that is damaged or has a later version. Every input then counts as changed.
func Decode(text []byte) *Record {
	r := varints.Reader{Rest: text}
	found := r.Unsigned(version, "the version")
	r.Check(found > 0, "the version is unknown")
	var record Record
	if found > 1 {
		for kind := range record.doubted {
			record.doubted[kind] = r.Signed()
		}
		for range r.Unsigned(maxCommands, "the number of commands") {
			record.commands = append(record.commands, Command(r.Unsigned(math.MaxUint64, "a command")))
		}
	}
	name := func() string { return r.Text(maxNameLength, "a name") }
	entries, sources, pathHash := map[uint64]entry{}, []Source{{}}, uint64(0)
	for left := r.Unsigned(maxEntries, "the count"); left > 0 && r.Err == nil; left-- {
		pathHash += r.Unsigned(1<<pathHashBits, "a path")
		flags := r.Unsigned(uint64(len(sources))<<1|1, "a source")
		if int(flags>>1) == len(sources) {
			sources = append(sources, Source{name(), name(), name()})
		}
		e := entry{source: sources[flags>>1]}
		if flags&1 != 0 {
			var content [8]byte
			copy(content[:], r.Bytes(8))
			e.content, e.time = binary.LittleEndian.Uint64(content[:]), r.Signed()
			if found > 1 {
				e.overwritten = r.Signed()
			}
		}
		entries[pathHash] = e
	}
	if r.Err != nil || len(r.Rest) > 0 {
		return &Record{}
	}
	record.entries = entries
	return &record
}
