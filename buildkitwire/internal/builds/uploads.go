package builds

import (
	"context"
	"io"
	"net/http/httptrace"
	"strconv"
	"strings"
)

// CountUploads returns a context whose HTTP requests add their bodies' sizes to SentBytes. It works through
// BuildKit's own exporters and the clouds' SDKs, none of which reports what it sends.
func (b *Build) CountUploads(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{WroteHeaderField: func(name string, values []string) {
		if strings.EqualFold(name, "Content-Length") && len(values) == 1 {
			size, _ := strconv.ParseInt(values[0], 10, 64) // net/http has written it
			b.SentBytes.Add(size)
		}
	}})
}

// CountedBody counts a request body of unknown size, which CountUploads cannot see.
func (b *Build) CountedBody(body io.Reader) io.Reader { return io.TeeReader(body, uploadCounter{b}) }

type uploadCounter struct{ build *Build }

func (c uploadCounter) Write(p []byte) (int, error) {
	c.build.SentBytes.Add(int64(len(p)))
	return len(p), nil
}
