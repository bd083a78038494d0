package integration

import (
	"bytes"
	"compress/flate"
	"encoding/base64"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var encodedStepList = regexp.MustCompile(`"selector":"([\w-]{100,})"`)

func (s *scene) configOf(cache string) []byte {
	return must(os.ReadFile(s.registry.BlobPath(must(s.registry.Manifest(cache, "latest"))(s.T).Config.Digest)))(s.T)
}

// stepListOf returns the JSON of a cache's step list.
func (s *scene) stepListOf(cache string) string {
	encoded := encodedStepList.FindSubmatch(s.configOf(cache))
	require.NotNil(s, encoded, "%s", s.configOf(cache))
	return string(must(io.ReadAll(flate.NewReader(base64.NewDecoder(base64.RawURLEncoding, bytes.NewReader(encoded[1])))))(s.T))
}

func (s *scene) replaceStepList(cache, list string) {
	var compressed bytes.Buffer
	writer := must(flate.NewWriter(&compressed, flate.DefaultCompression))(s.T)
	must(io.WriteString(writer, list))(s.T)
	require.NoError(s, writer.Close())
	config := encodedStepList.ReplaceAll(s.configOf(cache), []byte(`"selector":"`+base64.RawURLEncoding.EncodeToString(compressed.Bytes())+`"`))
	manifest := must(s.registry.Manifest(cache, "latest"))(s.T).Manifest
	manifest.Config = must(s.registry.PutBlob(cache, manifest.Config.MediaType, config))(s.T)
	require.NoError(s, s.registry.PutManifest(cache, "latest", manifest))
}

func TestTheStepListHoldsNoInstructionsText(t *testing.T) {
	s := newScene(t)
	files := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "file") }))
	t.Cleanup(files.Close)
	repository, commit := gitServer(t)
	commit(project{})
	withPassword := func(url string) string { return strings.Replace(url, "://", "://ci:hunter2@", 1) }
	dockerfile := "FROM " + s.ref("base") + ` AS hidden
RUN TOKEN=hunter2 touch /app
RUN --mount=type=cache,id=hunter2,target=/cache true
RUN ["/bin/echo", "hunter2"]
RUN <<hunter2
echo hunter2 again
hunter2
ADD ` + withPassword(files.URL) + `/file?key=hunter2 /file
ADD ` + withPassword(repository) + `#main /source
FROM scratch AS final
COPY --from=hidden /app /app
`
	requireOnlyOutlines := func(cache string) {
		t.Helper()
		require.NotContains(t, s.stepListOf(cache), "hunter2")
		require.Contains(t, s.stepListOf(cache), `"RUN touch"`)
	}
	s.buildAndStop(s.ours(), dockerfile, s.cacheFlags(chunked)...)
	requireOnlyOutlines("cache")
	var names []string
	for _, step := range reported[cacheInspection](t, "inspect", s.ref("cache")).Steps {
		names = append(names, step.Text)
	}
	require.Equal(t, []string{"FROM", "RUN touch", "RUN true", "RUN echo", "RUN", "ADD", "ADD", "COPY"}, names)
	require.Contains(t, printed(t, "inspect", s.ref("cache")), "[hidden 2] RUN touch (line 2)")

	// Version 1 had the text, and no lines. It is still read, but its text is neither shown nor passed on.
	old := regexp.MustCompile(`"line":\d+,`).ReplaceAllString(s.stepListOf("cache"), "")
	s.replaceStepList("cache", strings.Replace(old, `"RUN touch"`, `"RUN TOKEN=hunter2 touch /app"`, 1))
	require.Regexp(t, `\[hidden 2\] RUN touch +yes`, printed(t, "inspect", s.ref("cache")))
	convert(t, s.ref("cache"), s.ref("converted"))
	requireOnlyOutlines("converted")
	build := s.buildAndStop(s.ours(), strings.Replace(dockerfile, "TOKEN=", "KEY=", 1), s.cacheFlags(chunked)...)
	require.Equal(t, `its command has changed; it was "RUN touch"`, causesIn(build)["hidden 2"], build.Progress)
	requireOnlyOutlines("cache")
}
