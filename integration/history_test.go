package integration

import (
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestBundleIsWhatBuildxWrites(t *testing.T) {
	b := newScene(t).remoteBuilder(harness.DaemonOptions{Program: harness.Buildkitd})
	buildx := currentBuildx(t, b.addr)
	dir := t.TempDir()
	run := func(last string, arguments ...string) error {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte("FROM "+b.ref("base")+"\nRUN "+last), 0o644))
		command := buildx.Command(arguments...)
		command.Dir = dir
		_, err := harness.Output(command)
		return err
	}
	// Run our export before buildx's, while the builder has not stored the trace yet.
	same := func(arguments ...string) bundle {
		path := filepath.Join(t.TempDir(), "ours")
		command := exec.Command(must(host.Path(harness.Lazylayerd))(t), append([]string{"history", "export", "--addr", b.addr, "-o", path}, arguments...)...)
		command.Env = buildx.Env
		must(harness.Output(command))(t)
		ours := readBundle(t, path)
		ours.requireSameAs(exportWith(t, buildx, arguments...))
		return ours
	}

	require.NoError(t, run("echo '<a> & é'", "build", "--provenance=true", "--push", "--tag", b.ref("app"), "."))
	pushed := same()
	require.Contains(t, pushed.config(), `"localState"`)
	require.Equal(t, ocispec.MediaTypeImageIndex, pushed.layer("application/json").Annotations["vnd.export-build.descriptor.mediatype"])

	require.ErrorContains(t, run("echo oops && exit 7", "build", "."), "exit code: 7")
	failed := same()
	require.Contains(t, failed.config(), `"externalError"`)
	require.Contains(t, string(failed.blob(failed.layer(logType))), "oops")

	// The current buildx keeps its command line out of the trace, but the trace contains each request's URL.
	secrets := ",ghtoken=hush,SECRET_ACCESS_KEY=hush,session_token=hush,access_key_id=hush,a=ghs_" + strings.Repeat("hush", 9) + ",b=github_pat_" + strings.Repeat("hush", 20) + "_1"
	cache := "type=registry,scope=main,ref=" + b.ref("cache") + secrets
	download := "true\nADD http://" + b.ref("v2/?"+strings.ReplaceAll(secrets, "hush", "open")) + " /file"
	require.NoError(t, run(download, "build", "--cache-from", cache, "--cache-to", cache, "."))
	secretive := same()
	require.Contains(t, must(harness.Output(b.daemon.Buildctl("debug", "histories", "--format", "{{.Record.FrontendAttrs}}")))(t), "hush")
	require.NotContains(t, secretive.all(), "hush")
	require.Contains(t, secretive.trace(), "ghtoken=xxxxx,SECRET_ACCESS_KEY=xxxxx,session_token=xxxxx,access_key_id=xxxxx,a=xxxxx,b=xxxxx")
	require.Contains(t, secretive.config(), `\"scope\":\"main\"`)

	require.NoError(t, os.WriteFile(filepath.Join(dir, "docker-bake.hcl"), []byte(`target "default" {}`), 0o644))
	require.NoError(t, run("echo baked", "bake"))
	require.Contains(t, same().config(), `"stateGroup"`)

	require.Len(t, same("--all").ids(), 4)
	require.Equal(t, append(pushed.ids(), failed.ids()...), same(pushed.ids()[0], "^2").ids())
}

// buildx lists the results in random order, so only the manifests may differ.
func TestBundleOfSeveralPlatformsAndOutputs(t *testing.T) {
	b := newScene(t).remoteBuilder(harness.DaemonOptions{Program: harness.Buildkitd})
	must(b.daemon.Build("FROM scratch\nCOPY Dockerfile /", "--opt", "platform=linux/amd64,linux/arm64",
		"--output", "type=image,name=one", "--output", "type=image,name=two,oci-mediatypes=false"))(t)
	ours, theirs := b.export(), exportWith(t, currentBuildx(t, b.addr))
	require.Equal(t, theirs.config(), ours.config())
	layers := ours.manifests()[0].Layers
	require.Len(t, layers, 6)
	require.ElementsMatch(t, theirs.manifests()[0].Layers, layers)
	for _, layer := range layers {
		require.Equal(t, theirs.blob(layer), ours.blob(layer))
	}
}

func TestSecretsAreRemovedFromBuildctlsCommandLine(t *testing.T) {
	b := newScene(t).remoteBuilder(harness.DaemonOptions{})
	cache := "type=registry,ref=" + b.ref("cache") + ",token=hush"
	b.record("RUN true", "--import-cache", cache, "--export-cache", cache)
	ours, theirs := b.export(), exportWith(t, currentBuildx(t, b.addr))
	require.NotContains(t, ours.all(), "hush")
	require.Contains(t, theirs.trace(), "token=hush")
	require.Equal(t, strings.ReplaceAll(theirs.trace(), "token=hush", "token=xxxxx"), ours.trace())
}

// longLog is a step with a 6 MB log, which is more than a blob reader may buffer.
const longLog = "RUN head -c 4500000 /dev/urandom | base64"

var unclippedLogs = []string{"BUILDKIT_STEP_LOG_MAX_SIZE=-1", "BUILDKIT_STEP_LOG_MAX_SPEED=-1"}

func TestExportCostsOneCallPerBlob(t *testing.T) {
	b := newScene(t).remoteBuilder(harness.DaemonOptions{Env: unclippedLogs})
	b.record(longLog, "--output", "type=image,name=app")
	blobs := b.export().manifests()[0].Layers
	require.Len(t, blobs, 4)
	require.Greater(t, blobs[1].Size, int64(6e6))

	b.calls.TakeTraffic()
	b.export()
	traffic := b.calls.TakeTraffic()
	require.Equal(t, len(blobs), traffic.ContentReads())
	require.Len(t, traffic.Requests, len(blobs)+2, "the others list records and workers")

	// The export must request all blobs before the first one has arrived.
	stalled := b.faultyFront(20_000, func(net.Conn) {})
	b.requireNoFile("silent for 3s", "--addr", stalled, "--timeout=3")
	require.Equal(t, len(blobs), b.calls.TakeTraffic().ContentReads())
}

// faultyFront starts a proxy that forwards the given number of bytes from the builder, and then
// calls fault with the client's connection.
func (b *remoteBuilder) faultyFront(bytes int64, fault func(client net.Conn)) (address string) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))(b.T)
	b.Cleanup(func() { _ = listener.Close() })
	go func() {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		defer client.Close()
		builder, err := net.Dial("tcp", strings.TrimPrefix(b.addr, "tcp://"))
		if err != nil {
			return
		}
		defer builder.Close()
		go func() {
			_, _ = io.CopyN(client, builder, bytes)
			fault(client)
		}()
		_, _ = io.Copy(builder, client)
	}()
	return "tcp://" + listener.Addr().String()
}

// requireNoFile checks that an export fails and leaves no file in the output directory.
func (b *remoteBuilder) requireNoFile(want string, arguments ...string) {
	b.Helper()
	dir := b.TempDir()
	requireRefusal(b.T, 1, want, append([]string{"history", "export", "--addr", b.addr, "-o", filepath.Join(dir, "bundle")}, arguments...)...)
	require.Empty(b, must(os.ReadDir(dir))(b.T))
}

func TestAFailedExportLeavesNoFile(t *testing.T) {
	b := newScene(t).remoteBuilder(harness.DaemonOptions{Program: harness.Buildkitd, Env: unclippedLogs})
	b.requireNoFile("the builder has no build records")
	id := b.record(longLog)
	whole := b.export()

	b.requireNoFile(`the builder has no record "unknown"`, id, "unknown")
	b.requireNoFile("there is no record ^1", "^1")
	b.requireNoFile(`"^x" is no offset`, "^x")
	b.requireNoFile("ID is empty", "builder/node/")
	for _, bytes := range []int64{200, 20_000, 5_000_000} {
		b.requireNoFile("the connection to the builder was lost", "--addr", b.faultyFront(bytes, func(client net.Conn) { _ = client.Close() }))
	}

	earlier := filepath.Join(t.TempDir(), "earlier")
	require.NoError(t, os.WriteFile(earlier, []byte("kept"), 0o644))
	trace := must(harness.Output(b.daemon.Buildctl("debug", "histories", "--format", "{{.Record.Trace.Digest}}")))(t)
	for role, blob := range map[string]digest.Digest{"log": whole.layer(logType).Digest, "trace": digest.Digest(strings.TrimSpace(trace))} {
		want := fmt.Sprintf("the %s of record %s (%s): digest mismatch", role, id, blob)
		flipByteOf(t, b.blobPath(blob), 0)
		b.requireNoFile(want)
		requireRefusal(t, 1, want, "history", "export", "--addr", b.addr)
		requireRefusal(t, 1, want, "history", "export", "--addr", b.addr, "-o", earlier)
		flipByteOf(t, b.blobPath(blob), 0)
	}
	require.Equal(t, "kept", string(must(os.ReadFile(earlier))(t)))
	b.export().requireSameAs(whole)

	dir, midway := t.TempDir(), make(chan struct{})
	stalled := b.faultyFront(1_000_000, func(net.Conn) { close(midway) })
	command := exec.Command(must(host.Path(harness.Lazylayerd))(t), "history", "export", "--addr", stalled, "-o", filepath.Join(dir, "bundle"))
	require.NoError(t, command.Start())
	<-midway
	require.NoError(t, command.Process.Signal(syscall.SIGTERM))
	require.EqualError(t, command.Wait(), "exit status 1")
	require.Empty(t, must(os.ReadDir(dir))(t))

	require.NoError(t, os.Truncate(b.blobPath(whole.layer(logType).Digest), 100))
	b.requireNoFile("digest mismatch: the builder has fewer than")
}

func TestChoosingRecords(t *testing.T) {
	b := newScene(t).remoteBuilder(harness.DaemonOptions{Program: harness.OldBuildkitd})
	client := b.startEndlessBuild(b.daemon)
	canceled := must(runningBuilds(b.daemon))(t)
	b.requireNoFile("build " + canceled + " is still running")
	b.requireNoFile("build "+canceled+" is still running", canceled)
	require.NoError(t, client.Stop())
	require.Eventually(t, func() bool {
		_, _, status := lazylayerd(t, "history", "export", "--addr", b.addr, canceled)
		return status == 0
	}, time.Minute, 100*time.Millisecond)

	second, third := b.record("RUN echo 2"), b.record("RUN echo 3")
	require.Equal(t, []string{third}, b.export().ids())
	require.Equal(t, []string{third, second, canceled}, b.export("--all").ids())
	b.export("--all").requireSameAs(exportWith(t, currentBuildx(t, b.addr), "--all"))
	require.Equal(t, []string{canceled, second}, b.export("builder/node/"+canceled, "^1", second).ids())

	b.startEndlessBuild(b.daemon)
	running := must(runningBuilds(b.daemon))(t)
	command := exec.Command(must(host.Path(harness.Lazylayerd))(t), "history", "export", "--finalize")
	command.Env = []string{"BUILDKIT_HOST=" + b.daemon.Address}
	stdout, stderr, status := finish(t, command)
	require.Equal(t, "build "+running+" is still running, and was left out\n", stderr)
	require.Zero(t, status)
	dir := t.TempDir()
	file, link := filepath.Join(dir, "file"), filepath.Join(dir, "link")
	require.NoError(t, os.WriteFile(file, []byte(stdout), 0o600))
	readBundle(t, file).requireSameAs(b.export(third))

	require.Equal(t, stdout, printed(t, "history", "export", "--addr", b.addr, "-o", "/dev/stdout"))
	require.NoError(t, os.Symlink(file, link))
	printed(t, "history", "export", "--addr", b.addr, "-o", link, second)
	require.Equal(t, []string{second}, readBundle(t, file).ids())
	require.Equal(t, os.FileMode(0o600), must(os.Stat(file))(t).Mode())
	requireRefusal(t, 1, "is a directory", "history", "export", "--addr", b.addr, "-o", dir)
	requireRefusal(t, 1, "cannot write "+dir+"/no/file: no such file", "history", "export", "--addr", b.addr, "-o", dir+"/no/file")
	requireRefusal(t, 1, "no space left", "history", "export", "--addr", b.addr, "-o", "/dev/full")
}

// securedBuilder starts a builder that requires mutual TLS, and returns the flags that a client needs.
func (s *scene) securedBuilder() (b *remoteBuilder, flags []string) {
	certificate, key := selfSigned(s.T)
	flags = []string{"--tlscacert", certificate, "--tlscert", certificate, "--tlskey", key}
	return s.remoteBuilder(harness.DaemonOptions{Program: harness.Buildkitd, Flags: slices.Clone(flags)}), flags
}

func TestExportOverMutualTLS(t *testing.T) {
	b, flags := newScene(t).securedBuilder()
	id := b.record("RUN true")
	require.Equal(t, []string{id}, b.export(flags...).ids())

	certificate, key := flags[1], flags[5]
	for _, names := range [][]string{{"ca.pem", "cert.pem", "key.pem"}, {"ca.crt", "tls.crt", "tls.key"}} {
		dir := t.TempDir()
		for i, source := range []string{certificate, certificate, key} {
			fromWindows := "\ufeff" + strings.ReplaceAll(string(must(os.ReadFile(source))(t)), "\n", "\r\n")
			require.NoError(t, os.WriteFile(filepath.Join(dir, names[i]), []byte(fromWindows), 0o600))
		}
		require.Equal(t, []string{id}, b.export("--tlsdir", dir).ids())
	}

	stranger, strangersKey := selfSigned(t)
	b.requireNoFile("if it uses TLS")
	b.requireNoFile("no builder answers", "--tlscacert", certificate)
	b.requireNoFile("no builder answers", "--tlscacert", certificate, "--tlscert", stranger, "--tlskey", strangersKey)
	b.requireNoFile("unknown authority", append(flags, "--tlscacert", stranger)...)
	b.requireNoFile("wanted to match elsewhere", append(flags, "--tlsservername", "elsewhere")...)
	b.requireNoFile("private key does not match", append(flags, "--tlskey", strangersKey)...)
	b.requireNoFile("holds no PEM certificate", "--tlscacert", key)
	b.requireNoFile("go together", "--tlscert", certificate)
	b.requireNoFile("has neither ca.pem nor ca.crt", "--tlsdir", t.TempDir())
	b.requireNoFile("does not go with", append(flags, "--tlsdir", t.TempDir())...)
	pasted := string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: []byte("hush")}))
	b.requireNoFile("--tlskey takes a file's path, not its contents: no such file or directory\n", append(flags, "--tlskey="+pasted)...)
}

func TestExportRefusesWrongUsage(t *testing.T) {
	t.Parallel()
	absent := filepath.Join(t.TempDir(), "absent")
	export := func(status int, want string, arguments ...string) {
		t.Helper()
		requireRefusal(t, status, want, append([]string{"history", "export", "--addr", "unix://" + absent}, arguments...)...)
	}
	requireRefusal(t, 2, "a command is needed; see `lazylayerd history --help`", "history")
	export(2, "see `lazylayerd history export --help`", "--nonsense")
	export(2, "--all takes no REF", "--all", "id")
	export(2, "a REF is empty", "")
	export(2, "the FILE of -o is empty", "-o", "")
	export(2, "from 0 to", "--timeout=-1")
	export(1, "no builder answers at unix://"+absent+": dial unix "+absent+": connect: no such file or directory\n")
	export(1, "no such file or directory", "--wait", "--timeout=1")
	for _, address := range []string{"127.0.0.1:1", "http://127.0.0.1:1", "tcp://127.0.0.1", "unix://"} {
		export(1, "it must be unix://PATH, tcp://HOST:PORT", "--addr", address)
	}
	mute := must(net.Listen("unix", absent))(t)
	defer mute.Close()
	export(1, "it was silent for 1s", "--timeout=1")
}

// The connection helper runs a fake ssh, which runs the real buildctl dial-stdio.
func TestExportThroughAConnectionHelper(t *testing.T) {
	b := newScene(t).remoteBuilder(harness.DaemonOptions{})
	id, dir := b.record("RUN true"), t.TempDir()
	export := func(ssh string) (stderr string, status int) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "ssh"), []byte("#!/bin/sh\n"+ssh), 0o755))
		command := exec.Command(must(host.Path(harness.Lazylayerd))(t), "history", "export", "--addr", "ssh://ci@127.0.0.1", "-o", filepath.Join(dir, "bundle"))
		command.Env = []string{"PATH=" + dir}
		_, stderr, status = finish(t, command)
		return stderr, status
	}
	stderr, status := export("echo 'Permission denied' >&2; exit 255")
	require.Equal(t, 1, status)
	require.Contains(t, stderr, "Permission denied")
	require.NotContains(t, stderr, "--tlscacert")

	stderr, status = export("exec " + strings.Join(b.daemon.Buildctl("dial-stdio").Args, " "))
	require.Zero(t, status, stderr)
	require.Equal(t, []string{id}, readBundle(t, filepath.Join(dir, "bundle")).ids())
}
