package compat

// This file works out what a step does with its inputs.

import (
	"cmp"
	"fmt"
	"path"
	"strings"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/pb"
	srctypes "github.com/moby/buildkit/source/types"
	"github.com/opencontainers/go-digest"
)

// Selector names files whose contents go into a step's cache key.
type Selector struct {
	Path string
	// FollowsLink is set if a symlink at Path stands for its target.
	FollowsLink bool
	// If any of these is set, BuildKit lists the whole input.
	HasWildcard      bool
	Include, Exclude []string
}

// Input describes how a step uses one of its inputs.
type Input struct {
	Step digest.Digest
	// IsBase is set if the step's first result has the input's layers below its own.
	IsBase bool
	// IsMounted is set if the step reads the input, and does not merely pass its layers on.
	IsMounted bool
	// IsStage is set if the input is an image or was made by steps, and so never changes. BuildKit updates a context in place.
	IsStage bool
	// IsWritten is set if one of a file operation's actions starts from the input.
	IsWritten bool
	// Selected lists the files that the step copies or mounts from the input.
	Selected []Selector
}

// InputsOf returns one Input for each of v.Inputs.
func InputsOf(v solver.Vertex) []Input {
	definition, _ := v.Sys().(*pb.Op)
	isMerge := definition.GetMerge() != nil
	inputs := make([]Input, len(v.Inputs()))
	for i, edge := range v.Inputs() {
		input := Input{Step: edge.Vertex.Digest(), IsBase: isMerge, IsMounted: !isMerge && definition.GetDiff() == nil}
		input.IsStage = isStage(edge.Vertex)
		for _, m := range definition.GetExec().GetMounts() {
			if m.Input == int64(i) && m.MountType == pb.MountType_BIND {
				input.IsBase = input.IsBase || m.Output == 0
				if selector := path.Join("/", m.Selector); isKeyedByContent(m, selector) {
					input.Selected = append(input.Selected, Selector{Path: selector, FollowsLink: true})
				}
			}
		}
		for _, action := range definition.GetFile().GetActions() {
			input.IsWritten = input.IsWritten || action.Input == int64(i)
			input.Selected = append(input.Selected, ownerFiles(action, int64(i))...)
			if c := action.GetCopy(); c != nil && action.SecondaryInput == int64(i) {
				input.Selected = append(input.Selected, Selector{
					Path: path.Join("/", c.Src), Include: c.IncludePatterns, Exclude: c.ExcludePatterns,
					FollowsLink: c.FollowSymlink, HasWildcard: c.AllowWildcard && strings.ContainsAny(c.Src, "*?["),
				})
			}
		}
		input.IsBase = (input.IsBase || input.IsWritten) && edge.Index == 0
		inputs[i] = input
	}
	return inputs
}

func isStage(v solver.Vertex) bool {
	definition, _ := v.Sys().(*pb.Op)
	if source := definition.GetSource(); source != nil {
		return strings.HasPrefix(source.Identifier, srctypes.DockerImageScheme+"://")
	}
	actions := definition.GetFile().GetActions()
	isHeredoc := len(v.Inputs()) == 0 && len(actions) == 1 && actions[0].GetMkfile() != nil
	return !isHeredoc
}

// ownerFiles returns the files of an input in which an action looks up its owner's names.
func ownerFiles(action *pb.FileAction, input int64) (files []Selector) {
	owner := cmp.Or(action.GetCopy().GetOwner(), action.GetMkdir().GetOwner(), action.GetMkfile().GetOwner(),
		action.GetSymlink().GetOwner())
	if name := owner.GetUser().GetByName(); name != nil && name.Input == input {
		files = append(files, Selector{Path: "/etc/passwd", FollowsLink: true})
	}
	if name := owner.GetGroup().GetByName(); name != nil && name.Input == input {
		files = append(files, Selector{Path: "/etc/group", FollowsLink: true})
	}
	return files
}

// SelectionKey identifies all that decides the digest of the files that a file operation takes from an input.
func SelectionKey(v solver.Vertex, input int) digest.Digest {
	definition, _ := v.Sys().(*pb.Op)
	text := fmt.Sprintf("%#v", InputsOf(v)[input].Selected)
	for _, action := range definition.GetFile().GetActions() {
		text += fmt.Sprintf(" %q %q", action.GetCopy().GetSrc(), action.GetCopy().GetRequiredPaths())
	}
	return digest.FromString(text)
}

func isKeyedByContent(m *pb.Mount, selector string) bool {
	if m.ContentCache == pb.MountContentCache_OFF || m.ContentCache == pb.MountContentCache_DEFAULT && m.Dest == pb.RootMount {
		return false
	}
	return m.Output == int64(pb.SkipOutput) || m.Readonly || selector == pb.RootMount
}

// IsRunsRoot reports whether a RUN writes its layer to record.
func IsRunsRoot(record cache.RefMetadata) bool {
	return strings.HasPrefix(record.GetDescription(), "mount / from exec ")
}

// StepsCgroup returns the cgroup below which a daemon that may create cgroups puts its steps. parent is its setting.
func StepsCgroup(parent string) string { return path.Join("/", parent, "buildkit") }

// DirectoryCopy is a file operation that does nothing but copy a whole directory's contents, with their modes and times.
type DirectoryCopy struct {
	// Source and Base are indexes into the step's inputs. Base is negative for scratch.
	Source, Base int
	Dest         string
	// SetsOwner is set if the copy gives all files the same owner.
	SetsOwner bool
}

// DirectoryCopyOf describes v if it is a DirectoryCopy. It cannot check that the source is a directory.
func DirectoryCopyOf(v solver.Vertex) (_ DirectoryCopy, ok bool) {
	definition, _ := v.Sys().(*pb.Op)
	actions := definition.GetFile().GetActions()
	if len(actions) != 1 || actions[0].GetCopy() == nil {
		return DirectoryCopy{}, false
	}
	action, c := actions[0], actions[0].GetCopy()
	found := DirectoryCopy{Source: int(action.SecondaryInput), Base: int(action.Input), Dest: c.Dest, SetsOwner: c.Owner != nil}
	if found.Source < 0 || max(found.Source, found.Base) >= len(v.Inputs()) {
		return found, false
	}
	source := InputsOf(v)[found.Source]
	selector := source.Selected[0]
	return found, found.Source != found.Base && source.IsStage && len(source.Selected) == 1 &&
		c.DirCopyContents && c.Mode == -1 && c.ModeStr == "" && c.Timestamp == -1 &&
		!selector.HasWildcard && len(selector.Include)+len(selector.Exclude) == 0
}
