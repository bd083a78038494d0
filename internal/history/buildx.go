package history

import (
	"cmp"
	"encoding/json"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	dockerconfig "github.com/docker/cli/cli/config"
)

// buildxState is what buildx records on the client about a build that it starts. Docker Desktop uses it to name
// and group builds.
type buildxState struct {
	Build *buildxBuild `json:"localState,omitempty"`
	Bake  *buildxBake  `json:"stateGroup,omitempty"`
}

type buildxBuild struct {
	Target, LocalPath, DockerfilePath string
	GroupRef                          string `json:",omitempty"`
}

type buildxBake struct {
	Targets []string `json:",omitempty"`
	Refs    []string
}

// readBuildxState returns an empty state for a build that this user's buildx did not start.
func readBuildxState(id string) (state buildxState) {
	if strings.ContainsAny(id, `/\*?[`) {
		return state
	}
	notes := os.DirFS(filepath.Join(cmp.Or(os.Getenv("BUILDX_CONFIG"), filepath.Join(dockerconfig.Dir(), "buildx")), "refs"))
	if byBuilderAndNode, _ := fs.Glob(notes, "*/*/"+id); len(byBuilderAndNode) > 0 {
		state.Build = readNote[buildxBuild](notes, byBuilderAndNode[0])
	}
	if state.Build != nil && state.Build.GroupRef != "" {
		state.Bake = readNote[buildxBake](notes, path.Join("__group__", state.Build.GroupRef))
	}
	return state
}

func readNote[Note buildxBuild | buildxBake](notes fs.FS, name string) (note *Note) {
	if text, err := fs.ReadFile(notes, name); err != nil || json.Unmarshal(text, &note) != nil {
		return nil
	}
	return note
}
