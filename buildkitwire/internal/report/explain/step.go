package explain

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/platforms"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/pb"
	sourcetypes "github.com/moby/buildkit/source/types"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// step is a vertex of the running build.
type step struct {
	vertex solver.Vertex
	kind   steplist.Kind
	origin origin
	// isHelper is set for a step that a Dockerfile frontend adds by itself, as for a here-document.
	isHelper bool
	inputs   []*input
	// described has no inputs and no layers. It may be called only once BuildKit has resolved the step's sources.
	described func() steplist.Step
	scope     func() scope
	lineage   func() steplist.Hash
}

func definitionOf(v solver.Vertex) *pb.Op {
	definition, _ := v.Sys().(*pb.Op)
	return definition
}

func kindOf(v solver.Vertex) steplist.Kind {
	switch definition := definitionOf(v); {
	case definition.GetExec() != nil:
		return steplist.Run
	case definition.GetFile() != nil:
		return steplist.File
	case definition.GetMerge() != nil:
		return steplist.Merge
	}
	switch scheme, _, _ := strings.Cut(definitionOf(v).GetSource().GetIdentifier(), "://"); scheme {
	case sourcetypes.DockerImageScheme, sourcetypes.OCIScheme:
		return steplist.Image
	case sourcetypes.LocalScheme:
		return steplist.Context
	case sourcetypes.GitScheme:
		return steplist.Git
	case sourcetypes.HTTPScheme, sourcetypes.HTTPSScheme:
		return steplist.Download
	default:
		return steplist.Other
	}
}

func isExecuted(kind steplist.Kind) bool { return kind == steplist.Run || kind == steplist.File }

func (b *Build) stepOf(v solver.Vertex) *step {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.stepOfLocked(v)
}

func (b *Build) stepOfLocked(v solver.Vertex) *step {
	if known, ok := b.steps[v.Digest()]; ok {
		return known
	}
	s := &step{vertex: v, kind: kindOf(v), origin: b.instructions.originOf(v)}
	s.isHelper = isExecuted(s.kind) && s.origin.file == nil && len(b.instructions) > 0
	for i, used := range compat.InputsOf(v) {
		from := b.stepOfLocked(v.Inputs()[i].Vertex)
		s.inputs = append(s.inputs, &input{Input: used, user: s, position: i, from: from, build: b})
	}
	s.scope = sync.OnceValue(func() scope {
		if position := s.origin.position(); position >= 0 {
			return s.origin.file.scopeOf(position, s.variables())
		}
		return scope{}
	})
	s.described = sync.OnceValue(func() steplist.Step { return s.describe(b.sourceOf(v)) })
	s.lineage = sync.OnceValue(func() steplist.Hash {
		parts := []steplist.Hash{s.described().Key}
		for _, base := range s.bases() {
			parts = append(parts, base.lineage())
		}
		return steplist.HashOf(parts...)
	})
	b.steps[v.Digest()] = s
	return s
}

// bases returns the steps whose layers lie below this step's own. Only a merge has more than one.
func (s *step) bases() (bases []*step) {
	for _, in := range s.inputs {
		if in.IsBase {
			bases = append(bases, in.from)
		}
	}
	return bases
}

func (s *step) stage() string { return s.origin.place().stage }

const maxTextLength = 120

// text returns the start of the instruction, on one line. It is for this build's own messages, and is never stored.
func (s *step) text() string {
	node := s.origin.node()
	if node == nil {
		return ""
	}
	text := []rune(strings.Join(strings.Fields(node.Original), " "))
	if len(text) > maxTextLength {
		return string(text[:maxTextLength-3]) + "..."
	}
	return string(text)
}

func (s *step) name() string { return s.origin.place().prefix + s.text() }

// variables returns the names in a RUN's environment, sorted.
func (s *step) variables() (names []string) {
	for _, variable := range definitionOf(s.vertex).GetExec().GetMeta().GetEnv() {
		name, _, _ := strings.Cut(variable, "=")
		names = append(names, name)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (s *step) describe(source builds.Source) steplist.Step {
	definition := definitionOf(s.vertex)
	described := steplist.Step{Kind: s.kind, Key: steplist.HashOf(string(s.kind), source.Key)}
	place := s.origin.place()
	described.Stage, described.Number, described.Target = place.stage, place.number, place.target
	if s.origin.file != nil && !s.origin.file.hasComputedNames() {
		described.Variables = s.variables()
	}
	if node := s.origin.node(); node != nil {
		described.Outline, described.Line, described.TextHash = steplist.Outline(node.Original), node.StartLine, hashOfText(node)
	}
	if platform := definition.GetPlatform(); platform != nil && (s.kind == steplist.Run || s.kind == steplist.Image) {
		described.Platform = platforms.Format(platform.Spec())
	}
	switch s.kind {
	case steplist.Context: // its key is new in every session
		described.Key = steplist.HashOf(s.kind)
	case steplist.Image, steplist.Git:
		version := source.Pin[strings.IndexByte(source.Pin, ':')+1:]
		described.Version = version[:min(len(version), 12)]
	case steplist.Run, steplist.File:
		described.Key, described.Settings = s.key(), s.settings()
	}
	return described
}

// key returns the key of the step alone. A here-document counts as part of the step.
func (s *step) key() steplist.Hash {
	keys, err := compat.KeysOf(context.Background(), s.vertex)
	if err != nil { // BuildKit fails the build for the same reason
		return ""
	}
	parts := []steplist.Hash{steplist.Hash(keys.Digest)}
	for _, in := range s.inputs {
		if in.from.isHelper {
			parts = append(parts, in.from.lineage())
		}
	}
	return steplist.HashOf(parts...)
}

const (
	// runOptions is the setting for what a client can change about a RUN without a build argument.
	runOptions = "options"
	// definedNames is the setting for the sequence of names that the ARG and ENV instructions in scope define.
	definedNames = "names"
)

func (s *step) settings() map[string]steplist.Hash {
	var names []string
	for _, defined := range s.scope().definitions {
		names = append(names, keywordOf(defined.node), defined.name)
	}
	settings := map[string]steplist.Hash{definedNames: steplist.HashOf(names...)}
	maps.Copy(settings, s.scope().settings)
	if exec := definitionOf(s.vertex).GetExec().CloneVT(); exec != nil {
		// Clear every field into which an argument can be expanded.
		meta := exec.GetMeta()
		meta.Args, meta.Env, meta.Cwd, meta.User, meta.ProxyEnv, exec.Secretenv = nil, nil, "", "", nil, nil
		exec.Mounts = slices.DeleteFunc(exec.Mounts, func(m *pb.Mount) bool { return m.GetDest() != "/dev/shm" })
		if meta.Hostname != "" {
			meta.Hostname = "set"
		}
		for _, host := range meta.GetExtraHosts() {
			host.IP = "" // BuildKit's key ignores it too
		}
		text, _ := json.Marshal(exec) // BuildKit has marshalled the same type for its key
		settings[runOptions] = steplist.HashOf(string(text))
	}
	return settings
}
