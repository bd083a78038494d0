package harness

import (
	"bufio"
	"io"
	"net/http"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// watchRequests reads everything that a client sends.
// It reports each request if the client uses unencrypted HTTP/1 or HTTP/2.
func watchRequests(stream io.Reader, report func(Request)) {
	buffered := bufio.NewReaderSize(stream, packetSize)
	if start, _ := buffered.Peek(3); string(start) == http2.ClientPreface[:3] {
		_, _ = buffered.Discard(len(http2.ClientPreface))
		watchHTTP2(buffered, report)
	} else {
		watchHTTP1(buffered, report)
	}
	_, _ = io.Copy(io.Discard, buffered)
}

func watchHTTP1(stream *bufio.Reader, report func(Request)) {
	for {
		request, err := http.ReadRequest(stream)
		if err != nil {
			return
		}
		report(Request{request.Method, request.RequestURI, request.Header.Get("Range"), time.Now()})
		_, _ = io.Copy(io.Discard, request.Body)
	}
}

func watchHTTP2(stream io.Reader, report func(Request)) {
	const initialTableSize = 4096
	framer := http2.NewFramer(io.Discard, stream)
	framer.ReadMetaHeaders = hpack.NewDecoder(initialTableSize, nil)
	for {
		frame, err := framer.ReadFrame()
		if err != nil {
			return
		}
		if headers, ok := frame.(*http2.MetaHeadersFrame); ok {
			report(Request{Method: headers.PseudoValue("method"), URI: headers.PseudoValue("path"), Time: time.Now()})
		}
	}
}
