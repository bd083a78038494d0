package integration

import (
	"archive/tar"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// remoteBuilder is a daemon that listens on TCP, behind a separate link.
type remoteBuilder struct {
	*scene
	daemon *harness.Daemon
	calls  *harness.Link
	// port is the daemon's own address. addr reaches the daemon through the link.
	port, addr string
}

func (s *scene) remoteBuilder(options harness.DaemonOptions) *remoteBuilder {
	b := &remoteBuilder{scene: s, calls: &harness.Link{}, port: must(harness.FreeAddress())(s.T)}
	options.Flags = append(options.Flags, "--addr", "tcp://"+b.port)
	b.daemon = start(s.T, options)
	b.addr = "tcp://" + must(b.calls.Relay(b.port))(s.T)
	s.Cleanup(b.calls.Close)
	return b
}

// record runs a build with buildctl, and returns the build record's ID even if the build fails.
func (b *remoteBuilder) record(rest string, flags ...string) string {
	refFile := filepath.Join(b.TempDir(), "ref")
	build, _ := b.daemon.Build("FROM "+b.ref("base")+"\n"+rest, append(flags, "--ref-file", refFile)...)
	require.FileExists(b, refFile, build.Progress)
	return string(must(os.ReadFile(refFile))(b.T))
}

func (b *remoteBuilder) export(arguments ...string) bundle {
	b.Helper()
	path := filepath.Join(b.TempDir(), "ours")
	require.Empty(b, printed(b.T, append([]string{"history", "export", "--addr", b.addr, "-o", path}, arguments...)...))
	return readBundle(b.T, path)
}

func newBuildx(t *testing.T, program, address string) *harness.BuildxClient {
	return must(harness.NewBuildxClient(program, t.TempDir(), address))(t)
}

func currentBuildx(t *testing.T, address string) *harness.BuildxClient {
	return newBuildx(t, must(host.Path(harness.Buildx))(t), address)
}

// startEndlessBuild starts a long build, waits until its step is running, and returns the client's process.
func (s *scene) startEndlessBuild(daemon *harness.Daemon) *harness.Process {
	command := daemon.Buildctl(must(harness.BuildArguments(s.TempDir(), "FROM "+s.ref("base")+"\nRUN echo begun && sleep 600"))(s.T)...)
	client := must(harness.StartProcess(command, func(p *harness.Process) bool { return strings.Contains(p.Log(), " begun\n") }))(s.T)
	s.Cleanup(func() { require.NoError(s, client.Stop()) })
	return client
}

// runningBuilds returns the IDs of the running builds, one per line.
func runningBuilds(daemon *harness.Daemon) (string, error) {
	ids, err := harness.Output(daemon.Buildctl("debug", "histories", "--format", "{{if not .Record.CompletedAt}}{{.Record.Ref}}{{end}}"))
	return strings.TrimSpace(ids), err
}

func exportWith(t *testing.T, buildx *harness.BuildxClient, arguments ...string) bundle {
	t.Helper()
	path := filepath.Join(t.TempDir(), "theirs")
	must(harness.Output(buildx.Command(append([]string{"history", "export", "--finalize", "-o", path}, arguments...)...)))(t)
	return readBundle(t, path)
}

// bundle is an archive of exported build records.
type bundle struct {
	t       *testing.T
	listing []string
	files   map[string]string
}

func readBundle(t *testing.T, path string) bundle {
	t.Helper()
	b := bundle{t: t, files: map[string]string{}}
	require.NoError(t, harness.WalkBundle(path, func(header *tar.Header, content io.Reader) error {
		data, err := io.ReadAll(content)
		b.listing = append(b.listing, fmt.Sprintf("%c %o %s", header.Typeflag, header.Mode, header.Name))
		b.files[header.Name] = string(data)
		return err
	}))
	return b
}

func (b bundle) blob(desc ocispec.Descriptor) []byte {
	data := []byte(b.files["blobs/sha256/"+desc.Digest.Encoded()])
	require.Equal(b.t, desc.Digest, digest.FromBytes(data))
	require.Len(b.t, data, int(desc.Size))
	return data
}

func (b bundle) manifests() (manifests []ocispec.Manifest) {
	entries := decode[ocispec.Index](b.t, []byte(b.files["index.json"])).Manifests
	require.Len(b.t, entries, 1)
	if entries[0].MediaType == ocispec.MediaTypeImageIndex {
		entries = decode[ocispec.Index](b.t, b.blob(entries[0])).Manifests
	}
	for _, entry := range entries {
		manifests = append(manifests, decode[ocispec.Manifest](b.t, b.blob(entry)))
	}
	return manifests
}

func (b bundle) ids() (ids []string) {
	for _, manifest := range b.manifests() {
		ids = append(ids, decode[struct{ Ref string }](b.t, b.blob(manifest.Config)).Ref)
	}
	return ids
}

const (
	traceType = "application/vnd.buildkit.otlp.json.v0"
	logType   = "application/vnd.buildkit.status.v0"
)

// layer returns the first record's layer with the given media type.
func (b bundle) layer(mediaType string) ocispec.Descriptor {
	layers := b.manifests()[0].Layers
	i := slices.IndexFunc(layers, func(layer ocispec.Descriptor) bool { return layer.MediaType == mediaType })
	require.GreaterOrEqual(b.t, i, 0, "no %s in %v", mediaType, layers)
	return layers[i]
}

func (b bundle) config() string { return string(b.blob(b.manifests()[0].Config)) }
func (b bundle) trace() string  { return string(b.blob(b.layer(traceType))) }
func (b bundle) all() string    { return strings.Join(slices.Collect(maps.Values(b.files)), "\n") }

// requireSameAs checks that two bundles are equal.
// It starts with the parts that most often differ, so that a failure is readable.
func (b bundle) requireSameAs(want bundle) {
	b.t.Helper()
	require.Equal(b.t, want.trace(), b.trace())
	require.Equal(b.t, want.config(), b.config())
	require.Equal(b.t, want.manifests(), b.manifests())
	require.Equal(b.t, want.listing, b.listing)
	require.True(b.t, maps.Equal(want.files, b.files))
}

func (b *remoteBuilder) blobPath(blob digest.Digest) string {
	return filepath.Join(b.daemon.StateDir, "runc-overlayfs/content/blobs/sha256", blob.Encoded())
}
