// Package profiles encodes access profiles. A profile has one byte for each chunk of a blob. The byte is zero if
// the chunk was not read. Otherwise it is the chunk's wave, a number that says how early the chunk was read.
package profiles

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/klauspost/compress/flate"
)

const version = "v1:"

// Encode returns a version 1 profile, which applies to every step. It returns "" if no chunk was read.
func Encode(waveOf []byte) string {
	if isZero(waveOf) {
		return ""
	}
	return version + deflate(waveOf)
}

func isZero(chunks []byte) bool { return len(bytes.Trim(chunks, "\x00")) == 0 }

// Decode returns each chunk's wave: the earliest in which any step has read it.
func Decode(profile string, chunks int) ([]byte, error) {
	all, err := parse(profile)
	if err != nil {
		return nil, err
	}
	earliest := make([]byte, chunks)
	for _, r := range all {
		if len(r.chunks) != chunks {
			return nil, fmt.Errorf("it is not for a blob of %d chunks", chunks)
		}
		for i, wave := range r.waves() {
			if wave != 0 && (earliest[i] == 0 || wave < earliest[i]) {
				earliest[i] = wave
			}
		}
	}
	return earliest, nil
}

// writers pools flate writers, because a new one for each profile would allocate a megabyte.
var writers = sync.Pool{New: func() any {
	writer, _ := flate.NewWriter(nil, flate.DefaultCompression) // the level is valid
	return writer
}}

func deflate(data []byte) string {
	var compressed bytes.Buffer
	writer := writers.Get().(*flate.Writer)
	defer writers.Put(writer)
	writer.Reset(&compressed)
	_, _ = writer.Write(data) // writing to a bytes.Buffer cannot fail
	_ = writer.Close()
	return base64.RawStdEncoding.EncodeToString(compressed.Bytes())
}

func inflate(text string, limit int64) ([]byte, error) {
	compressed := base64.NewDecoder(base64.RawStdEncoding, strings.NewReader(text))
	data, err := io.ReadAll(io.LimitReader(flate.NewReader(compressed), limit+1))
	if err == nil && int64(len(data)) > limit {
		err = fmt.Errorf("it inflates past its limit of %d bytes", limit)
	}
	return data, err
}
