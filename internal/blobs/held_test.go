package blobs

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"testing/iotest"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/layer"
)

func TestPiecesGiveTheBlobAndOnlyWhatIsLackingIsFetched(t *testing.T) {
	blob := make([]byte, 3*maxShortGap)
	_, _ = rand.NewChaCha8([32]byte{}).Read(blob)
	desc := ocispec.Descriptor{Digest: digest.FromBytes(blob), Size: int64(len(blob))}
	for seed := range uint64(40) {
		var fetched atomic.Int64
		gaps := sourceFunc(func(_ context.Context, offset, length int64) (io.ReadCloser, error) {
			fetched.Add(length)
			return io.NopCloser(bytes.NewReader(blob[offset:][:length])), nil
		})

		random, lacking := rand.New(rand.NewPCG(seed, 0)), desc.Size
		var held []piece
		for offset := random.Int64N(2); offset < desc.Size; {
			part := layer.Part{Offset: offset, Length: min(1+random.Int64N(200_000), desc.Size-offset)}
			intact := []int64{part.Length, part.Length, part.Length / 2, 0}[random.IntN(4)]
			held = append(held, piece{Part: part, held: func(context.Context, int64, int64) (io.ReadCloser, error) {
				if intact == 0 {
					return nil, errors.New("it is lost")
				}
				return io.NopCloser(iotest.DataErrReader(bytes.NewReader(blob[part.Offset:][:intact]))), nil
			}})
			offset, lacking = part.End()+random.Int64N(1<<random.IntN(23)), lacking-intact
		}
		ctx, cancel := context.WithCancel(t.Context())
		body := &piecesBody{gaps: gaps, ctx: ctx, cancel: cancel, pieces: cover(layer.Part{Length: desc.Size}, held)}
		read, err := io.ReadAll(body)
		require.NoError(t, errors.Join(err, body.Close()), seed)
		require.True(t, bytes.Equal(blob, read), seed)
		require.Equal(t, lacking, fetched.Load(), seed)
	}
}
