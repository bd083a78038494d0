package explain

import (
	"cmp"
	"context"
	"slices"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// StepList describes the build that is exporting with ctx. stored has, by vertex, the layers that the cache gets.
func StepList(ctx context.Context, stored map[digest.Digest][]ocispec.Descriptor, isMax bool) (list steplist.List) {
	b := Of(builds.Exporting(ctx))
	b.holdSources()
	list = steplist.List{IsMax: isMax, BuildKit: compat.BuildKitVersion()}
	b.tracked.Try(func() {
		list = (&listWriter{List: list, build: b, stored: stored, positions: map[*step]int{}}).write(ctx)
	})
	return list
}

func (w *listWriter) write(ctx context.Context) steplist.List {
	_, w.imported = w.build.imported()
	var steps []*step
	for vertex := range w.stored {
		if v := w.build.tracked.Vertex(vertex); v != nil {
			steps = append(steps, w.build.stepOf(v))
		}
	}
	// The order of the Dockerfile is the easiest to read, and gives the same list for the same build.
	slices.SortFunc(steps, func(a, b *step) int {
		return cmp.Or(a.origin.line-b.origin.line, cmp.Compare(a.name(), b.name()), cmp.Compare(a.lineage(), b.lineage()))
	})
	for _, s := range steps {
		w.add(ctx, s)
	}
	for i := range w.Steps {
		if w.Steps[i].Layers == "" {
			w.Steps[i].Outline = ""
		}
	}
	return w.List
}

type listWriter struct {
	steplist.List
	build     *Build
	imported  []*storedList
	stored    map[digest.Digest][]ocispec.Descriptor
	positions map[*step]int
}

// add lists a step after its inputs, and returns its position.
func (w *listWriter) add(ctx context.Context, s *step) int {
	if position, ok := w.positions[s]; ok {
		return position
	}
	listed, layers := s.described(), w.stored[s.vertex.Digest()]
	for _, in := range s.inputs {
		described := steplist.Input{Step: w.add(ctx, in.from), IsBase: in.IsBase}
		if in.hasFiles() {
			// The cache must reveal neither the files of a stage that it leaves out, nor an argument that is part of a path.
			withEachFile := len(layers) > 0 && s.origin.node() != nil && !hasComputedSources(s.origin.node())
			described.Content, described.Files = w.filesOf(ctx, in, withEachFile)
		}
		listed.Inputs = append(listed.Inputs, described)
	}
	if len(layers) > 0 {
		listed.Layers = hashOfChain(layers)
		if bases := s.bases(); len(bases) > 0 && bases[0].kind == steplist.Image {
			w.noteImageLayers(bases[0], layers)
		}
	}
	if file := s.origin.file; file != nil && !hasDockerfile(w.Dockerfiles, file.hash) {
		w.Dockerfiles = append(w.Dockerfiles, file.stored())
	}
	w.positions[s], w.Steps = len(w.Steps), append(w.Steps, listed)
	return w.positions[s]
}

// noteImageLayers finds an image's layers at the bottom of a chain. BuildKit exports no result for the image itself.
func (w *listWriter) noteImageLayers(image *step, chain []ocispec.Descriptor) {
	ofImages, count := w.build.tracked.BaseLayers(chain), 0
	for ofImages[count].Digest != "" {
		count++
	}
	if count > 0 {
		w.Steps[w.positions[image]].Layers = hashOfChain(chain[:count])
	}
}

func hashOfChain(layers []ocispec.Descriptor) steplist.Hash {
	diffIDs := make([]digest.Digest, len(layers))
	for i, desc := range layers {
		diffIDs[i] = manifests.DiffID(desc)
	}
	return steplist.HashOfChain(diffIDs)
}

// filesOf reuses an imported list's hashes if the files are the same. That saves walking them, and it is the only
// way to have them for a Git commit that was a hit, and so has not been fetched.
func (w *listWriter) filesOf(ctx context.Context, in *input, withEachFile bool) (content steplist.Hash, files *steplist.Files) {
	content = in.content(ctx)
	for _, list := range w.imported {
		twin := list.twinOf(in.user)
		if twin == nil || in.position >= len(twin.Inputs) || twin.TextHash != in.user.described().TextHash {
			continue
		}
		old := twin.Inputs[in.position]
		isSameCommit := in.from.kind == steplist.Git && list.Steps[old.Step].Key == in.from.described().Key
		if content == "" && isSameCommit || content != "" && content == old.Content && old.Files != nil {
			content, files = old.Content, old.Files
			break
		}
	}
	if !withEachFile {
		return content, nil
	}
	if files == nil && in.content(ctx) != "" {
		if listed, err := in.list(ctx); err == nil { // a later build then says that it cannot name the files
			files = steplist.FilesOf(listed)
		}
	}
	return content, files
}
