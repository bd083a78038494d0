package integration

import (
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	contentapi "github.com/containerd/containerd/api/services/content/v1"
	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func startRelay(t *testing.T, env []string, arguments ...string) *harness.Relay {
	t.Helper()
	relay := must(host.StartRelay(env, arguments...))(t)
	t.Cleanup(func() {
		require.NoError(t, relay.Stop())
		require.True(t, relay.State().Success(), relay.Log())
	})
	return relay
}

func (b *remoteBuilder) relay(flags ...string) *harness.Relay {
	return startRelay(b.T, nil, append(flags, "--addr", b.addr, "--listen", "unix://"+filepath.Join(tempDir(b.T), "relay"))...)
}

func TestBuildsRunThroughTheRelay(t *testing.T) {
	b, flags := newScene(t).securedBuilder()
	relay := b.relay(flags...)
	through := *b.daemon
	through.Address = relay.Address

	// The context, a secret, the result and a cache are all transferred through the client's session.
	dir := t.TempDir()
	data := harness.Content(3, 20<<20)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "data"), data, 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "secret"), []byte("sesame"), 0o644))
	out := t.TempDir()
	build := must(through.Build("FROM "+b.ref("base")+` AS work
COPY --from=extra data /out/
RUN --mount=type=secret,id=word echo "open $(cat /run/secrets/word)"
FROM scratch
COPY --from=work /out /`,
		"--local", "extra="+dir, "--opt", "context:extra=local:extra", "--secret", "id=word,src="+filepath.Join(dir, "secret"),
		"--output", "type=local,dest="+out+"/files", "--export-cache", "type=local,dest="+out+"/cache"))(t)
	require.True(t, build.Printed("open sesame"), build.Progress)
	require.Equal(t, digest.FromBytes(data), digest.FromBytes(must(os.ReadFile(out+"/files/data"))(t)))
	require.FileExists(t, out+"/cache/index.json")

	// The error's position in the Dockerfile is in the gRPC status details, which the relay must forward.
	_, err := through.Build("FROM " + b.ref("base") + "\nRUN exit 7")
	require.ErrorContains(t, err, "exit code: 7")
	require.ErrorContains(t, err, ">>> RUN exit 7")

	// buildx drives the frontend over the gateway API.
	require.NoError(t, os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte("FROM scratch\nCOPY secret /copy"), 0o644))
	buildx := currentBuildx(t, relay.Address)
	must(harness.Output(buildx.Command("build", "--output", out+"/buildx", dir)))(t)
	require.Equal(t, "sesame", string(must(os.ReadFile(out+"/buildx/copy"))(t)))

	// Killing the client must cancel its step.
	require.NoError(t, b.startEndlessBuild(&through).Kill())
	require.Eventually(t, func() bool {
		running, err := runningBuilds(&through)
		return err == nil && running == ""
	}, time.Minute, 100*time.Millisecond)
}

func TestOldBuildxCostsOneReadPerBlobThroughTheRelay(t *testing.T) {
	program := tool(t, harness.OldBuildx)
	b := newScene(t).remoteBuilder(harness.DaemonOptions{Program: harness.Buildkitd, Env: unclippedLogs})
	b.record(longLog)
	for i := range 6 { // more blobs than the relay can buffer
		b.record("RUN echo " + strconv.Itoa(i))
	}
	direct := exportWith(t, newBuildx(t, program, b.addr), "--all")
	require.Greater(t, b.calls.TakeTraffic().ContentReads(), 200)

	exportWith(t, newBuildx(t, program, b.relay().Address), "--all").requireSameAs(direct)
	const blobsPerRecord = 3
	require.Equal(t, 7*blobsPerRecord, b.calls.TakeTraffic().ContentReads())
}

func dial(t *testing.T, target string) *grpc.ClientConn {
	connection := must(grpc.NewClient(target, grpc.WithTransportCredentials(insecure.NewCredentials())))(t)
	t.Cleanup(func() { _ = connection.Close() })
	return connection
}

func TestRelayAnswersAsTheBuilderDoes(t *testing.T) {
	options := harness.DaemonOptions{Program: harness.Buildkitd, Env: unclippedLogs, Dir: tempDir(t)}
	b := newScene(t).remoteBuilder(options)
	b.record(longLog)
	log := b.export().layer(logType)
	direct, relayed := dial(t, b.port), dial(t, b.relay().Address)

	type answer struct {
		data        digest.Digest
		firstOffset int64
		status      string
	}
	read := func(connection *grpc.ClientConn, request *contentapi.ReadContentRequest) (a answer) {
		stream, err := contentapi.NewContentClient(connection).Read(t.Context(), request)
		var data []byte
		for err == nil {
			var message *contentapi.ReadContentResponse
			if message, err = stream.Recv(); data == nil {
				a.firstOffset = message.GetOffset()
			}
			data = append(data, message.GetData()...)
		}
		a.data, a.status = digest.FromBytes(data), err.Error()
		return a
	}
	requireAlike := func(blob digest.Digest, offset, length int64) {
		t.Helper()
		request := &contentapi.ReadContentRequest{Digest: blob.String(), Offset: offset, Size: length}
		require.Equal(t, read(direct, request), read(relayed, request), "%v", request)
	}
	for _, offset := range []int64{-1, 0, 1, log.Size - 1, log.Size, log.Size + 1} {
		for _, length := range []int64{-1, 0, 1, 1 << 20, 1<<20 + 1} {
			requireAlike(log.Digest, offset, length)
		}
	}
	requireAlike(digest.FromString("unknown"), 0, 10)
	requireAlike("malformed", 0, 10)
	random := rand.New(rand.NewPCG(1, 1))
	for range 100 {
		requireAlike(log.Digest, random.Int64N(log.Size), 1+random.Int64N(50_000))
	}

	// The relay must forward a stream's header even if no message follows.
	watch := must(controlapi.NewControlClient(relayed).ListenBuildHistory(t.Context(), &controlapi.BuildHistoryRequest{ActiveOnly: true}))(t)
	require.NotEmpty(t, must(watch.Header())(t).Get("buildkit-current-timestamp"))
	err := relayed.Invoke(t.Context(), "/future.Service/Method", &controlapi.InfoRequest{}, &controlapi.InfoResponse{})
	require.Equal(t, codes.Unimplemented, grpcstatus.Code(err))

	// The relay outlives a restart of its builder.
	require.NoError(t, b.daemon.Stop())
	require.NotEqual(t, io.EOF.Error(), read(relayed, &contentapi.ReadContentRequest{Digest: log.Digest.String()}).status)
	options.Flags = []string{"--addr", "tcp://" + b.port}
	start(t, options)
	direct = dial(t, b.port)
	require.Eventually(t, func() bool {
		_, err := controlapi.NewControlClient(relayed).Info(t.Context(), &controlapi.InfoRequest{})
		return err == nil
	}, time.Minute, 100*time.Millisecond)
	requireAlike(log.Digest, 5, 1000)
}

func TestRelayIsPrivateUnlessToldOtherwise(t *testing.T) {
	b, flags := newScene(t).securedBuilder()
	flags = append(flags, "--addr", b.addr)
	workers := func(address string) *exec.Cmd {
		return exec.Command(must(host.Path(harness.Buildctl))(t), "--addr", address, "debug", "workers")
	}

	dir := tempDir(t)
	socket := filepath.Join(dir, "lazylayer/relay.sock")
	relay := startRelay(t, []string{"XDG_RUNTIME_DIR=" + dir}, flags...)
	require.Equal(t, "unix://"+socket, relay.Address)
	require.Equal(t, os.ModeSocket|0o600, must(os.Stat(socket))(t).Mode())
	must(harness.Output(workers(relay.Address)))(t)
	refuse := func(status int, want string, arguments ...string) {
		t.Helper()
		requireRefusal(t, status, want, append(append([]string{"relay"}, flags...), arguments...)...)
	}
	refuse(1, "another process is listening", "--listen", relay.Address)
	require.NoError(t, relay.Stop())
	require.NoFileExists(t, socket)

	refuse(1, "open to every user", "--listen", "unix://@abstract")
	refuse(1, "it must be unix://PATH or tcp://", "--listen", "127.0.0.1:0")
	refuse(2, "--allow-open-port", "--listen", "tcp://127.0.0.1:0")
	requireRefusal(t, 2, "--allow-open-port", "relay", "--addr", b.daemon.Address, "--listen", "tcp://127.0.0.1:0")
	requireRefusal(t, 1, "no builder answers", "relay", "--addr", "unix://"+socket, "--listen", "unix://"+socket)

	open := startRelay(t, nil, append(flags, "--listen", "tcp://127.0.0.1:0", "--allow-open-port")...)
	require.Contains(t, open.Log(), "anyone who can reach")
	// That relay's port is already open, so a second relay that connects to it needs no --allow-open-port.
	must(harness.Output(workers(startRelay(t, nil, "--addr", open.Address, "--listen", "tcp://127.0.0.1:0").Address)))(t)
}
