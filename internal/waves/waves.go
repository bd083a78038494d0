// Package waves encodes access profiles. A profile has one byte for each chunk of a blob: zero if
// the chunk was not read, and otherwise its wave, which says how early.
package waves

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/klauspost/compress/flate"
)

// Last is the latest wave. The earliest is 1.
const Last = 16

// Guessed is, in a cache mount's pack, the wave of what no build has been seen to read. Such a chunk is
// fetched, but not put in the page cache, which would hide whether it is used.
const Guessed = Last

const version = "v1:"

// Encode returns no text if no chunk was read.
func Encode(waveOf []byte) string {
	if len(bytes.Trim(waveOf, "\x00")) == 0 {
		return ""
	}
	var compressed bytes.Buffer
	writer, _ := flate.NewWriter(&compressed, flate.DefaultCompression) // neither the level nor the buffer can fail
	_, _ = writer.Write(waveOf)
	_ = writer.Close()
	return version + base64.RawStdEncoding.EncodeToString(compressed.Bytes())
}

// Decode returns each chunk's wave.
func Decode(profile string, chunks int) ([]byte, error) {
	encoded, known := strings.CutPrefix(profile, version)
	if !known {
		return nil, errors.New("this release does not know its version")
	}
	inflated := flate.NewReader(base64.NewDecoder(base64.RawStdEncoding, strings.NewReader(encoded)))
	waveOf, err := io.ReadAll(io.LimitReader(inflated, int64(chunks)+1))
	if err == nil && len(waveOf) != chunks {
		err = fmt.Errorf("it is not for a blob of %d chunks", chunks)
	}
	return waveOf, err
}
