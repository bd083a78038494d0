package index

import (
	"crypto/sha256"
	"encoding"
	"encoding/binary"
	"fmt"
	"hash"
	"strings"

	"github.com/opencontainers/go-digest"
)

const (
	skippableMagic      = 0x184d2a50
	skippableHeaderSize = 8

	locatorMagic = "lazylayr"
	locatorSize  = 8 + 8 + sha256.Size + sha256.Size + 8
	footerMagic  = "GnUlInUx"
	footerSize   = 40
	trailerSize  = locatorSize + skippableHeaderSize + footerSize

	// The footer's manifest type says whether the blob has a table of contents for other tools.
	manifestTypeNone = 0
	manifestTypeCRFS = 1
)

var errNoIndex = fmt.Errorf("%w: it has no index", ErrUnsupported)

// trailer is the fixed-size end of a blob: the locator of our table, then the
// footer that stargz-snapshotter reads.
type trailer struct {
	tableSize int64
	proof     proof
	tocDigest digest.Digest // what the blob claims about itself; not verified
	// sharesFrames is also an unverified claim.
	sharesFrames bool
}

func (t trailer) tailSize() int64 { return t.tableSize + trailerSize }

func (t trailer) appendLocator(b []byte, tocSum []byte) []byte {
	b = binary.LittleEndian.AppendUint64(b, uint64(t.tableSize))
	b = binary.LittleEndian.AppendUint64(b, t.proof.hashed)
	b = append(b, t.proof.state[:]...)
	b = append(b, tocSum...)
	return append(b, locatorMagic...)
}

func footer(tocOffset, tocStoredSize, tocSize, manifestType int64) []byte {
	var b []byte
	for _, field := range []int64{tocOffset, tocStoredSize, tocSize, manifestType} {
		b = binary.LittleEndian.AppendUint64(b, uint64(field))
	}
	return append(b, footerMagic...)
}

func parseTrailer(b []byte, blobSize int64) (trailer, error) {
	if !strings.HasSuffix(string(b[:locatorSize]), locatorMagic) || !strings.HasSuffix(string(b), footerMagic) {
		return trailer{}, errNoIndex
	}
	tableSize := binary.LittleEndian.Uint64(b)
	if tableSize > uint64(blobSize-trailerSize) {
		return trailer{}, fmt.Errorf("index is %w: it claims %d bytes of a blob of %d", ErrCorrupt, tableSize, blobSize)
	}
	if err := checkLimit("index bytes", tableSize, maxSectionSize); err != nil {
		return trailer{}, err
	}
	return trailer{
		tableSize: int64(tableSize),
		proof:     proof{hashed: binary.LittleEndian.Uint64(b[8:]), state: [sha256.Size]byte(b[16:])},
		tocDigest: digest.NewDigestFromBytes(digest.SHA256, b[16+sha256.Size:][:sha256.Size]),

		sharesFrames: binary.LittleEndian.Uint64(b[trailerSize-len(footerMagic)-8:]) == manifestTypeNone,
	}, nil
}

// proof lets a reader verify the compact table against the digest of the JSON table of contents without
// fetching the JSON. The JSON ends with the compact table's digest. The proof is the SHA-256 state just before
// that ending, so a reader can finish the hash. Forging a proof requires a pseudo-preimage of SHA-256's
// compression function.
type proof struct {
	hashed uint64 // bytes hashed so far, a multiple of the block size
	state  [sha256.Size]byte
}

// stateMagic starts crypto/sha256's marshalled state.
const stateMagic = "sha\x03"

func newProof(h hash.Hash, hashed int64) proof {
	state, _ := h.(encoding.BinaryMarshaler).MarshalBinary() // SHA-256's never fails
	return proof{hashed: uint64(hashed), state: [sha256.Size]byte(state[len(stateMagic):])}
}

func tocEnding(table []byte) []byte {
	return fmt.Appendf(nil, `"lazylayerTableDigest":"sha256:%x"}`, sha256.Sum256(table))
}

func (p proof) tocDigest(table []byte) (digest.Digest, error) {
	if p.hashed%sha256.BlockSize != 0 {
		return "", fmt.Errorf("index is %w: its proof does not end on a block", ErrCorrupt)
	}
	state := append([]byte(stateMagic), p.state[:]...)
	state = append(state, make([]byte, sha256.BlockSize)...)
	state = binary.BigEndian.AppendUint64(state, p.hashed)
	h := sha256.New()
	if err := h.(encoding.BinaryUnmarshaler).UnmarshalBinary(state); err != nil {
		return "", err
	}
	h.Write(tocEnding(table))
	return digest.NewDigest(digest.SHA256, h), nil
}

func checkLimit(what string, value, limit uint64) error {
	if value > limit {
		return fmt.Errorf("%w: %d %s exceed the limit of %d", ErrUnsupported, value, what, limit)
	}
	return nil
}
