package origin

import (
	"context"
	"io"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// Metered charges a blob for what is read from source. A resumed range counts as one request.
func Metered(table *layer.Table, blob digest.Digest, source fetch.Source) fetch.Source {
	return meter{table, blob, source}
}

type meter struct {
	table  *layer.Table
	blob   digest.Digest
	source fetch.Source
}

func (m meter) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	m.table.Charge(m.blob, layer.Cost{Requests: 1})
	body, err := m.source.ReadRange(ctx, offset, length)
	if err != nil {
		return nil, err
	}
	return meteredBody{body, m}, nil
}

type meteredBody struct {
	io.ReadCloser
	meter meter
}

func (b meteredBody) Read(dest []byte) (int, error) {
	n, err := b.ReadCloser.Read(dest)
	b.meter.table.Charge(b.meter.blob, layer.Cost{Bytes: int64(n)})
	return n, err
}
