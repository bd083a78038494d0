package explain

// This file lists the files that a step takes from the build context or from Git.

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	rootedpaths "github.com/containerd/continuity/fs"
	"github.com/moby/buildkit/cache/contenthash"
	"github.com/moby/buildkit/worker"
	"github.com/moby/patternmatcher"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// maxListedFiles bounds the time and the memory that one input's listing takes.
const maxListedFiles = 100_000

// input is one step's use of another.
type input struct {
	compat.Input
	user, from *step
	position   int
	build      *Build

	mu       sync.Mutex
	checksum steplist.Hash
	files    []steplist.ListedFile
}

// hasFiles reports whether the step's key covers the contents of files from the context or from Git.
func (in *input) hasFiles() bool {
	return len(in.Selected) > 0 && (in.from.kind == steplist.Context || in.from.kind == steplist.Git)
}

// content returns "" if BuildKit has not fetched the files. Otherwise BuildKit has their checksums already.
func (in *input) content(ctx context.Context) steplist.Hash {
	in.mu.Lock()
	defer in.mu.Unlock()
	source := in.build.sourceOf(in.from.vertex)
	if in.checksum != "" || !in.hasFiles() || source.Files == nil {
		return in.checksum
	}
	keys, err := compat.KeysOf(ctx, in.user.vertex)
	if err != nil || keys.Deps[in.position].ComputeDigestFunc == nil {
		return ""
	}
	sum, err := keys.Deps[in.position].ComputeDigestFunc(ctx, worker.NewWorkerRefResult(source.Files, nil), source.Users)
	if err == nil {
		in.checksum = steplist.HashOf(sum)
	}
	return in.checksum
}

// listFiles lists a COPY's files while the build goes on, so that the export need not wait for them.
func (s *step) listFiles(ctx context.Context) {
	for _, in := range s.inputs {
		if in.content(ctx) != "" {
			_, _ = in.list(ctx) // the export tries again
		}
	}
}

// list may be called only if content has returned a hash.
func (in *input) list(ctx context.Context) (_ []steplist.ListedFile, err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.files != nil {
		return in.files, nil
	}
	source := in.build.sourceOf(in.from.vertex)
	files, seen := []steplist.ListedFile{}, map[string]bool{}
	add := func(name string, info fs.FileInfo) error {
		if seen[name] || name == "/" {
			return nil
		}
		seen[name] = true
		if len(seen) > maxListedFiles {
			return errors.New("there are too many files")
		}
		file := steplist.ListedFile{Path: name[1:], Mode: uint16(info.Sys().(*syscall.Stat_t).Mode)}
		if !info.IsDir() {
			sum, err := contenthash.Checksum(ctx, source.Files, name, contenthash.ChecksumOpts{}, source.Users)
			if err != nil {
				return err
			}
			file.Checksum = sum.String()
		}
		files = append(files, file)
		return context.Cause(ctx)
	}
	err = in.withRoot(ctx, func(root string) (err error) {
		for i := 0; i < len(in.Selected) && err == nil; i++ {
			err = walkSelected(root, in.Selected[i], add)
		}
		return err
	})
	if err == nil {
		in.files = files
	}
	return in.files, err
}

func (in *input) withRoot(ctx context.Context, use func(root string) error) error {
	source := in.build.sourceOf(in.from.vertex)
	if source.Files == nil {
		return errors.New("the build has released its files")
	}
	return compat.WithMount(ctx, source.Files, source.Users, use)
}

// walkSelected visits the files that a selector names, by their paths below root. It follows no link out of root.
func walkSelected(root string, selector compat.Selector, visit func(name string, info fs.FileInfo) error) error {
	include, includeErr := patternmatcher.New(selector.Include)
	exclude, excludeErr := patternmatcher.New(selector.Exclude)
	tops, err := matchesOf(root, selector)
	if err := errors.Join(includeErr, excludeErr, err); err != nil {
		return err
	}
	for _, top := range tops {
		err := filepath.Walk(top, func(onDisk string, info fs.FileInfo, err error) error {
			if err != nil {
				return err
			}
			below := strings.TrimPrefix(onDisk[len(top):], "/")
			isIncluded, includeErr := include.MatchesOrParentMatches(below)
			isExcluded, excludeErr := exclude.MatchesOrParentMatches(below)
			if err := errors.Join(includeErr, excludeErr); err != nil || isExcluded || !isIncluded && len(selector.Include) > 0 {
				return err
			}
			return visit(path.Join("/", onDisk[len(root):]), info)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// matchesOf returns the places on disk that a selector's path stands for.
func matchesOf(root string, selector compat.Selector) ([]string, error) {
	matches := []string{root}
	parts := strings.FieldsFunc(selector.Path, func(r rune) bool { return r == '/' })
	for i, part := range parts {
		var next []string
		for _, dir := range matches {
			names := []string{part}
			if selector.HasWildcard && strings.ContainsAny(part, "*?[") {
				names, _ = fs.Glob(os.DirFS(dir), part) // BuildKit has accepted the pattern
			}
			for _, name := range names {
				match, err := filepath.Join(dir, name), error(nil)
				if i < len(parts)-1 || selector.FollowsLink {
					match, err = rootedpaths.RootPath(root, match[len(root):])
					if err != nil {
						return nil, err
					}
				}
				if info, err := os.Lstat(match); err == nil && (info.IsDir() || i == len(parts)-1) {
					next = append(next, match)
				}
			}
		}
		matches = next
	}
	return matches, nil
}

// checksumWithMode returns the checksum that a regular file below root would have with another mode.
func checksumWithMode(root, name string, mode uint16) (string, error) {
	onDisk := filepath.Join(root, name)
	file, err := os.Open(onDisk)
	if err != nil {
		return "", err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	sum, err := contenthash.NewFileHash(onDisk, withMode{info, compat.FileModeOf(uint32(mode))})
	if err != nil {
		return "", err
	}
	_, err = io.Copy(sum, file)
	return digest.NewDigest(digest.SHA256, sum).String(), err
}

type withMode struct {
	fs.FileInfo
	mode fs.FileMode
}

func (i withMode) Mode() fs.FileMode { return i.mode }
