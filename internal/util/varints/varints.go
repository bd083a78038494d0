// Package varints reads formats that consist of varints and of byte strings with a varint length.
package varints

import (
	"encoding/binary"
	"errors"
	"math"
)

// Reader reads untrusted bytes. After its first error, every read returns a zero value.
type Reader struct {
	// Rest holds the unread bytes.
	Rest []byte
	Err  error
}

// Check makes the reader fail with the given text unless a condition holds.
func (r *Reader) Check(holds bool, otherwise string) {
	if !holds && r.Err == nil {
		r.Rest, r.Err = nil, errors.New(otherwise)
	}
}

// Unsigned reads a number of at most limit. what names the number in the error.
func (r *Reader) Unsigned(limit uint64, what string) uint64 {
	n, length := binary.Uvarint(r.Rest)
	if length <= 0 || n > limit {
		r.Check(length > 0, "it ends too early")
		r.Check(false, what+" is past its limit")
		return 0
	}
	r.Rest = r.Rest[length:]
	return n
}

// Signed reads what [binary.AppendVarint] has written.
func (r *Reader) Signed() int64 {
	zigzag := r.Unsigned(math.MaxUint64, "a number")
	return int64(zigzag>>1) ^ -int64(zigzag&1)
}

// Bytes reads length bytes, without copying them.
func (r *Reader) Bytes(length uint64) []byte {
	if r.Check(length <= uint64(len(r.Rest)), "it ends too early"); r.Err != nil {
		return nil
	}
	found := r.Rest[:length]
	r.Rest = r.Rest[length:]
	return found
}

// Text reads a length of at most limit, and then that many bytes.
func (r *Reader) Text(limit uint64, what string) string {
	return string(r.Bytes(r.Unsigned(limit, what)))
}
