package server

// This file serves the files that a step copies or mounts from another stage. The daemon gets them in bulk here,
// instead of one by one through FUSE.

import (
	"bufio"
	"context"
	"encoding/gob"
	"errors"
	"hash"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/patternmatcher"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// NewFileHash begins the digest of a file without extended attributes. mode is as in stat(2). The contents follow.
type NewFileHash func(mode, uid, gid uint32, size int64, target string) (hash.Hash, error)

// listing is what a selection finds.
type listing struct {
	// selected has the files that the step takes. others has those that its cache key may depend on otherwise.
	selected, others []fs.Selected
	skipped          []string
}

// crossesSlashes finds the patterns that cannot be matched one element at a time: escapes, and classes that may hold a slash.
var crossesSlashes = regexp.MustCompile(`\\|\[\^|\[[^]]*(/|[\x00-/]-)`)

// stepsBack reports whether a symlink's target has ".." after a name. BuildKit may then follow it to another place than the
// kernel would.
func stepsBack(file fs.Selected) bool {
	return strings.Count(file.Target, "..") != strings.Count(path.Clean(file.Target), "..")
}

func (srv *server) selectFiles(ctx context.Context, request protocol.FilesRequest) (l listing, err error) {
	stacks := srv.layers.chain(ctx, request.Chain)
	top, s := stacks[len(stacks)-1], request.Selection
	if err := top.wait(ctx); err != nil {
		return l, err
	} else if !s.HasPatterns() {
		l.selected, err = top.tree.Select(s.Path, s.FollowsLink)
		return l, err
	}
	if !s.HasWildcard || !crossesSlashes.MatchString(s.Path) {
		l, err = selectMatches(top.tree, s)
		if err != nil || !slices.ContainsFunc(l.selected, stepsBack) && !slices.ContainsFunc(l.others, stepsBack) {
			return l, err
		}
	}
	l.others, err = top.tree.Select("/", false)
	l.skipped = nil
	return l, err
}

func selectMatches(tree *fs.Tree, s protocol.Selection) (listing, error) {
	found, err := fs.Matches{Names: []string{s.Path}, Passed: []fs.Selected{{File: fs.File{Name: "/", Mode: unix.S_IFDIR}}}}, error(nil)
	if s.HasWildcard {
		found, err = tree.Match(s.Path)
	}
	include, includeErr := patternmatcher.New(s.Include)
	exclude, excludeErr := patternmatcher.New(s.Exclude)
	if err := errors.Join(err, includeErr, excludeErr); err != nil {
		return listing{}, err
	}
	l := listing{others: found.Passed, skipped: found.Skipped}
	for _, name := range found.Names {
		files, err := tree.Select(name, s.FollowsLink)
		if err != nil {
			return l, err
		}
		// The test need not be exact, because BuildKit itself reads any file that it misses.
		top := slices.IndexFunc(files, isDirectory)
		for i, file := range files {
			isTaken := true
			if top >= 0 && i > top && file.Size > 0 {
				below := strings.TrimPrefix(file.Name[len(files[top].Name):], "/")
				isIncluded, _ := include.MatchesOrParentMatches(below)
				isExcluded, _ := exclude.MatchesOrParentMatches(below)
				isTaken = (isIncluded || len(s.Include) == 0) && !isExcluded
			}
			if isTaken {
				l.selected = append(l.selected, file)
			} else {
				l.others = append(l.others, file)
			}
		}
	}
	return l, nil
}

func (srv *server) fetchFiles(ctx context.Context, request protocol.FilesRequest) error {
	l, err := srv.selectFiles(ctx, request)
	fs.FetchAll(l.selected)
	return err
}

func (srv *server) listFiles(ctx context.Context, request protocol.FilesRequest, w io.Writer) error {
	l, err := srv.selectFiles(ctx, request)
	if err != nil {
		return err
	}
	digests := make([][]byte, len(l.selected)+len(l.others))
	if request.WithDigests {
		fs.FetchAll(l.selected)
		err := inBatches(ctx, l.selected, func(i int, buffer []byte) (err error) {
			digests[i], err = srv.digestOf(l.selected[i], buffer)
			return err
		})
		if err != nil && ctx.Err() == nil {
			return srv.readFailed(request.Chain, err)
		} else if err != nil {
			return err
		}
	}
	buffered := bufio.NewWriterSize(w, 128<<10)
	encoder := gob.NewEncoder(buffered)
	for i, file := range append(l.selected, l.others...) {
		_ = encoder.Encode(&protocol.ListedFile{ // Flush reports any error
			Path: file.Name, Target: file.Target, Mode: file.Mode, UID: file.UID, GID: file.GID, Size: file.Size,
			ModTime: file.ModTime.Unix(), Layer: uint32(file.Layer), IsCopyable: isCopyable(file), Digest: digests[i],
		})
	}
	for _, dir := range l.skipped {
		_ = encoder.Encode(&protocol.ListedFile{Path: dir, IsSkipped: true})
	}
	return buffered.Flush()
}

// digestOf returns nil for a file that BuildKit must hash.
func (srv *server) digestOf(file fs.Selected, buffer []byte) ([]byte, error) {
	if !file.IsPlain {
		return nil, nil
	}
	sum, err := srv.newFileHash(file.Mode, file.UID, file.GID, file.Size, file.Target)
	if err == nil {
		err = copyContent(sum, file, buffer)
	}
	if err != nil {
		return nil, err
	}
	return sum.Sum(nil), nil
}

// readFailed marks the chain's lazy layers as failed, so that the next cache hit checks their blobs again.
func (srv *server) readFailed(chain layer.Chain, cause error) *layer.Error {
	for _, l := range chain {
		if opened := srv.layers.findLazy(l); opened != nil {
			opened.failed.Store(true)
		}
	}
	return layer.Classify("", cause)
}
