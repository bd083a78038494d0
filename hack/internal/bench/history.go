package main

import (
	"archive/tar"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// These contenders are clients, which all export a record from the same stock builder.
var (
	historyExport    = measure.Contender{Name: "lazylayer"}
	relayedOldBuildx = measure.Contender{Name: "buildx-0.34-relayed"}
	oldBuildx        = measure.Contender{Name: "buildx-0.34"}
	newBuildx        = measure.Contender{Name: "buildx-0.39"}
)

// recordedBuild is the build whose record is exported.
type recordedBuild struct {
	workload   func(*inputs) (measure.Workload, error)
	builderEnv []string
}

var (
	// Exporting typicalRecord takes old buildx about 300 calls, and each layer adds about five.
	typicalRecord = recordedBuild{workload: func(in *inputs) (measure.Workload, error) {
		w, err := in.compile()
		w.Dockerfile += strings.Repeat("\nRUN /app >> /runs && cat /runs", 18)
		return w, err
	}}
	longLogRecord = recordedBuild{
		workload: func(in *inputs) (measure.Workload, error) {
			base, err := in.goImage()
			return measure.Workload{Name: "long-log", Dockerfile: "FROM " + base + "\nRUN head -c 150000000 /dev/urandom | base64"}, err
		},
		builderEnv: []string{"BUILDKIT_STEP_LOG_MAX_SIZE=-1", "BUILDKIT_STEP_LOG_MAX_SPEED=-1"},
	}
)

// historyLab is a stock builder with one build record, behind a simulated network link.
type historyLab struct {
	host    *harness.Host
	dir     string
	link    *harness.Link
	address string
	// log is the digest of the build's log, which every exported bundle must contain.
	log digest.Digest
}

func runHistory(s scenario, in *inputs, o options, results *report) (err error) {
	lab := &historyLab{host: in.lab.Host, link: &harness.Link{}}
	defer lab.link.Close()
	port, err := harness.FreeAddress()
	if err != nil {
		return err
	}
	if lab.address, err = lab.link.Relay(port); err != nil {
		return err
	}
	lab.address = "tcp://" + lab.address
	if lab.dir, err = lab.host.TempDir(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lab.host.RemoveAll(lab.dir)) }()
	builder, err := lab.host.StartDaemon(harness.DaemonOptions{Program: harness.Buildkitd, Dir: lab.dir, Flags: []string{"--addr", "tcp://" + port}, Env: s.record.builderEnv})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, builder.Stop()) }()
	if err := lab.record(s, in, builder); err != nil {
		return err
	}

	lab.link.SetShape(remote.shape)
	samples, err := takeTurns(s, o.runs, func(c measure.Contender, _ time.Duration) (measure.Sample, error) {
		sample, err := lab.timeExport(c)
		log.Printf("%s: %s %.3f s, %d of %d calls are reads", s.name, c.Name, sample.Build.Seconds(), sample.Traffic.ContentReads(), len(sample.Traffic.Requests))
		if o.requests {
			logRequests(sample.Traffic.Requests)
		}
		return sample, err
	})
	if err == nil {
		results.add(s, remote.name, samples)
	}
	return err
}

// record runs a build as a CI job would: it exports a cache, and pushes an image.
func (l *historyLab) record(s scenario, in *inputs, builder *harness.Daemon) error {
	workload, err := s.record.workload(in)
	if err != nil {
		return err
	}
	log.Printf("%s: the build that is recorded", s.name)
	in.lab.Link.SetShape(loopback.shape)
	repository := fmt.Sprintf("%s/%s-%d", in.lab.Address, s.name, time.Now().Unix())
	// Use separate repositories for the cache and the image. They are pushed concurrently, and Distribution 2.8
	// rejects a manifest while one of its blobs is being pushed to the same repository again.
	flags := append(harness.CacheFlags(repository+"-cache:cache", measure.Stock.Export), "--output", "type=image,push=true,name="+repository, "--progress=quiet")
	dockerfile, _ := workload.NewLine()
	if _, err := builder.Build(dockerfile, append(flags, workload.Flags...)...); err != nil {
		return err
	}
	// Wait until the trace is stored, so that no timed export has to wait for it or runs without it.
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Second) {
		stored, err := harness.Output(builder.Buildctl("debug", "histories", "--format", "{{if .Record.Trace}}{{.Record.Logs.Digest}}{{end}}"))
		if _, unfinished := fmt.Sscan(stored, &l.log); err != nil || unfinished == nil {
			return err
		}
	}
	return errors.New("the builder stored no trace")
}

// timeExport times one export of the record. With a relay, it counts the relay's memory and CPU time instead of the
// client's. Each export gets a new relay, which has connected but has cached nothing.
func (l *historyLab) timeExport(c measure.Contender) (sample measure.Sample, err error) {
	home, err := os.MkdirTemp(l.dir, "client")
	if err != nil {
		return sample, err
	}
	defer os.RemoveAll(home)
	address := l.address
	if c.Name == relayedOldBuildx.Name {
		relay, startErr := l.host.StartRelay(nil, "--addr", l.address, "--listen", "unix://"+filepath.Join(home, "relay"))
		if startErr != nil {
			return sample, startErr
		}
		address = relay.Address
		defer func() {
			sample.PeakMemory = relay.PeakMemory()
			err = errors.Join(err, relay.Stop())
			sample.CPU = harness.CPUTime(relay.State())
		}()
	}
	bundle := filepath.Join(home, "bundle")
	command, err := l.command(c, home, address, "history", "export", "-o", bundle)
	if err != nil {
		return sample, err
	}
	l.link.TakeTraffic()
	start := time.Now()
	client, err := harness.StartProcess(command, func(*harness.Process) bool { return true })
	if err != nil {
		return sample, err
	}
	sample.PeakMemory = client.AwaitExit()
	sample.Build, sample.CPU, sample.Traffic = time.Since(start), harness.CPUTime(client.State()), l.link.TakeTraffic()
	if !client.State().Success() {
		return sample, fmt.Errorf("%s: %s: %s", c.Name, client.State(), client.Log())
	}
	sample.RecordBlobs, err = l.check(bundle)
	return sample, err
}

func (l *historyLab) command(c measure.Contender, home, address string, arguments ...string) (_ *exec.Cmd, err error) {
	var program string
	switch c.Name {
	case historyExport.Name:
		program, err = l.host.Path(harness.Lazylayerd)
		return exec.Command(program, append(arguments, "--addr", address)...), err
	case newBuildx.Name:
		program, err = l.host.Path(harness.Buildx)
	default:
		program, err = l.host.Tool(harness.OldBuildx)
	}
	if err != nil {
		return nil, err
	}
	buildx, err := harness.NewBuildxClient(program, home, address)
	return buildx.Command(arguments...), err
}

// check verifies a bundle of one record, and counts the layers of its manifest.
func (l *historyLab) check(bundle string) (layers int, err error) {
	const largestDocument = 1 << 20
	held := map[digest.Digest]bool{}
	var manifest ocispec.Manifest
	err = harness.WalkBundle(bundle, func(header *tar.Header, content io.Reader) error {
		digester := digest.SHA256.Digester()
		content = io.TeeReader(content, digester.Hash())
		var document ocispec.Manifest
		if json.NewDecoder(io.LimitReader(content, largestDocument)).Decode(&document) == nil && document.Config.MediaType == "application/vnd.buildkit.historyrecord.v0" {
			manifest = document
		}
		_, err := io.Copy(io.Discard, content)
		held[digester.Digest()] = digester.Digest().Encoded() == path.Base(header.Name)
		return err
	})
	for _, blob := range append(manifest.Layers, manifest.Config, ocispec.Descriptor{Digest: l.log}) {
		if !held[blob.Digest] {
			err = cmp.Or(err, fmt.Errorf("the bundle lacks %q", blob.Digest))
		}
	}
	return len(manifest.Layers), err
}
