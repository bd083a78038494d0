package sequences

// This file runs one build through BuildKit's Go client.

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/moby/buildkit/client"
	"github.com/opencontainers/go-digest"
	"github.com/tonistiigi/fsutil"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// result describes what one build did, as lines of text that are equal for two daemons that behave alike.
type result struct {
	// ran and saw hold the lines of the steps' output that start with "ran" and "saw".
	ran, saw []string
	contents
	// mountedLazily is set if the progress output reported lazily mounted layers.
	mountedLazily bool
	// startedMount says that a cache mount came from a cache.
	startedMount bool
	// failedAsPlanned says that a step exited with plannedExit.
	failedAsPlanned bool
}

// plannedExit is the status of a step that is meant to fail. Any other failure ends a sequence.
const plannedExit = "42"

var lazyLine = regexp.MustCompile(`lazylayer: [1-9]\d* layers? mounted lazily`)

var startedLine = regexp.MustCompile(`lazylayer: cache mount .* starts from `)

func (p *player) build(ctx context.Context, r request) (built result, err error) {
	outputDir, err := os.MkdirTemp(p.clientDir, "output")
	if err != nil {
		return built, err
	}
	files, err := fsutil.NewFS(p.contextDir())
	if err != nil {
		return built, err
	}
	options := client.SolveOpt{
		Frontend: "dockerfile.v0", FrontendAttrs: map[string]string{"target": r.target},
		LocalMounts: map[string]fsutil.FS{"context": files, "dockerfile": files},
	}
	if r.flavor != "" {
		options.FrontendAttrs["build-arg:FLAVOR"] = r.flavor
	}
	for _, c := range r.imports {
		options.CacheImports = append(options.CacheImports, p.importEntry(c))
	}
	if r.export != nil {
		options.CacheExports = append(options.CacheExports, p.exportEntry(*r.export))
	}
	var archive outputBuffer
	if r.output.kind != noOutput {
		options.Exports = append(options.Exports, p.outputEntry(r.output, outputDir, &archive))
	}
	if r.output.provenance {
		options.FrontendAttrs["attest:provenance"] = "mode=max"
	}

	statuses, read := make(chan *client.SolveStatus), make(chan result)
	go func() { read <- readProgress(statuses) }()
	response, err := p.client.Solve(ctx, nil, options, statuses)
	built = <-read
	if err != nil && strings.HasSuffix(err.Error(), "exit code: "+plannedExit) {
		built.failedAsPlanned = true
		return built, nil
	}
	if err != nil {
		return built, fmt.Errorf("%s: %w", r, err)
	}
	switch r.output.kind {
	case noOutput:
	case tarOutput:
		built.files, err = listTar(&archive)
	case localOutput:
		built.files, err = listDirectory(outputDir)
	case imageOutput:
		built.contents, err = p.describeImage(p.registryBlobs, digest.Digest(response.ExporterResponse["containerimage.digest"]))
	case ociOutput:
		built.contents, err = p.describeOCIArchive(&archive, digest.Digest(response.ExporterResponse["containerimage.digest"]))
	}
	if err != nil {
		return built, fmt.Errorf("reading the output of %s: %w", r, err)
	}
	return built, nil
}

func readProgress(statuses <-chan *client.SolveStatus) (r result) {
	printed := map[digest.Digest]string{}
	for status := range statuses {
		for _, log := range status.Logs {
			if log.Stream == 1 { // stdout only, because stderr could interrupt a line
				printed[log.Vertex] += string(log.Data)
			}
		}
		for _, vertex := range status.Vertexes {
			r.mountedLazily = r.mountedLazily || lazyLine.MatchString(vertex.Name)
		}
		for _, part := range status.Statuses {
			r.mountedLazily = r.mountedLazily || lazyLine.MatchString(part.ID)
			r.startedMount = r.startedMount || startedLine.MatchString(part.ID)
		}
	}
	for _, text := range printed {
		r.mountedLazily = r.mountedLazily || lazyLine.MatchString(text)
		for line := range strings.SplitSeq(text, "\n") {
			switch word, rest, _ := strings.Cut(line, " "); word {
			case "ran":
				r.ran = append(r.ran, rest)
			case "saw":
				r.saw = append(r.saw, rest)
			}
		}
	}
	return r
}

func (p *player) ref(name string) string { return p.registry.Address + "/" + p.namespace + "/" + name }

func (p *player) compressionName(c compression) string {
	if c == chunked && p.program == harness.Buildkitd {
		return string(plainZstd)
	}
	return string(c)
}

func (p *player) importEntry(c cache) client.CacheOptionsEntry {
	if c.kind == localCache {
		return client.CacheOptionsEntry{Type: "local", Attrs: map[string]string{"src": filepath.Join(p.clientDir, c.name)}}
	}
	if c.kind == registryCache && p.azurite != nil {
		return p.gitHubEntry(c, map[string]string{})
	}
	return client.CacheOptionsEntry{Type: "registry", Attrs: map[string]string{"ref": p.ref(c.name)}}
}

func (p *player) exportEntry(e export) client.CacheOptionsEntry {
	attributes := map[string]string{"mode": e.mode, "compression": p.compressionName(e.compression)}
	if e.withMounts {
		attributes["cache-mounts"] = "true"
	}
	if !e.merges {
		attributes["merge"], attributes["on-failure"] = "false", "false"
	}
	switch e.kind {
	case registryCache:
		if p.azurite != nil {
			if !e.merges { // stock writes gzip here, so ours must too if the two are compared
				delete(attributes, "compression")
			}
			return p.gitHubEntry(e.cache, attributes)
		}
		attributes["ref"] = p.ref(e.name)
	case localCache:
		attributes["dest"] = filepath.Join(p.clientDir, e.name)
	case inlineCache:
		clear(attributes)
	}
	return client.CacheOptionsEntry{Type: string(e.kind), Attrs: attributes}
}

type outputBuffer struct{ bytes.Buffer }

func (*outputBuffer) Close() error { return nil }

func (p *player) outputEntry(o output, dir string, archive *outputBuffer) client.ExportEntry {
	entry := client.ExportEntry{Type: string(o.kind), Attrs: map[string]string{}}
	switch o.kind {
	case localOutput:
		entry.OutputDir = dir
	case imageOutput:
		entry.Attrs["name"], entry.Attrs["push"] = p.ref(o.name), "true"
	default:
		entry.Output = func(map[string]string) (io.WriteCloser, error) { return archive, nil }
	}
	if o.compression != unspecified {
		entry.Attrs["compression"] = p.compressionName(o.compression)
		entry.Attrs["force-compression"] = strconv.FormatBool(o.forced)
		entry.Attrs["oci-mediatypes"] = "true"
	}
	return entry
}
