package ranges

import (
	"bufio"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzResponse(f *testing.F) {
	f.Add("HTTP/1.1 206 Partial Content\r\nContent-Range: bytes 90-109/500\r\n\r\n")
	f.Add("HTTP/1.1 200 OK\r\nContent-Length: 10\r\nContent-Encoding: identity\r\n\r\n")
	f.Add("HTTP/1.1 429 Slow\r\nRetry-After: Fri, 31 Dec 1999 23:59:59 GMT\r\n\r\n" + `{"errors":[{"message":"\u001b"}]}`)
	f.Add("HTTP/1.1 401 Who\r\nWWW-Authenticate: Bearer realm=\"r\",service=\"s\"\r\n\r\n")
	f.Fuzz(func(t *testing.T, text string) {
		response, err := http.ReadResponse(bufio.NewReader(strings.NewReader(text)), nil)
		if err != nil {
			return
		}
		defer response.Body.Close()
		markTokenInvalid(response.Header)
		messages := statusError(response, false).Error()
		if start, err := startOfBody(response, 100, 10); err == nil {
			require.True(t, 0 <= start && start <= 100, start)
		} else {
			messages += err.Error()
		}
		require.False(t, strings.ContainsFunc(messages, func(r rune) bool { return r < ' ' }), "%q", messages)
	})
}
