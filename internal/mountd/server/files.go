package server

// This file serves the files that a step copies or mounts from another stage. The daemon gets them in bulk here,
// instead of one by one through FUSE.

import (
	"bufio"
	"context"
	"encoding/gob"
	"io"
	"path"
	"strings"

	"github.com/moby/patternmatcher"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// contentBufferSize is large enough for a whole chunk. A chunk that is read whole is not kept in memory.
const contentBufferSize = 512 << 10

// selectFiles returns the files that the request selects, and the other files that belong in the listing.
func (srv *server) selectFiles(ctx context.Context, request protocol.FilesRequest) (selected, others []fs.Selected, err error) {
	stacks := srv.layers.chain(ctx, request.Chain)
	top, s := stacks[len(stacks)-1], request.Selection
	if err := top.wait(ctx); err != nil {
		return nil, nil, err
	}
	tree := top.tree
	for _, dir := range request.Above {
		if tree, err = fs.Extracted(tree, dir); err != nil {
			return nil, nil, err
		}
	}
	if !s.HasPatterns() {
		selected, err = tree.Select(s.Path, s.FollowsLink)
		return selected, nil, err
	}
	all, err := tree.Select("/", false)
	matches := matcherOf(s)
	others = all[:0]
	for _, file := range all {
		if matches(file.Name) {
			selected = append(selected, file)
		} else {
			others = append(others, file)
		}
	}
	return selected, others, err
}

// matcherOf returns a test for whether s selects a name. The test need not be exact, because BuildKit itself reads
// any file that the test misses.
func matcherOf(s protocol.Selection) func(name string) bool {
	include, includeErr := patternmatcher.New(s.Include)
	exclude, excludeErr := patternmatcher.New(s.Exclude)
	depth := strings.Count(strings.TrimSuffix(s.Path, "/"), "/")
	return func(name string) bool {
		parts := strings.SplitN(name, "/", depth+2)
		if len(parts) <= depth || includeErr != nil || excludeErr != nil {
			return false
		}
		start := path.Join("/", strings.Join(parts[:depth+1], "/"))
		if matches, _ := path.Match(s.Path, start); start != s.Path && (!matches || !s.HasWildcard) {
			return false
		} else if len(parts) == depth+1 {
			return true
		}
		isIncluded, _ := include.MatchesOrParentMatches(parts[depth+1])
		isExcluded, _ := exclude.MatchesOrParentMatches(parts[depth+1])
		return (isIncluded || len(s.Include) == 0) && !isExcluded
	}
}

func (srv *server) fetchFiles(ctx context.Context, request protocol.FilesRequest) error {
	selected, _, err := srv.selectFiles(ctx, request)
	fs.FetchAll(selected)
	return err
}

func (srv *server) listFiles(ctx context.Context, request protocol.FilesRequest, w io.Writer) error {
	selected, others, err := srv.selectFiles(ctx, request)
	if err != nil {
		return err
	}
	if request.WithContents {
		fs.FetchAll(selected)
	}
	buffered, buffer := bufio.NewWriterSize(w, 128<<10), make([]byte, contentBufferSize)
	encoder := gob.NewEncoder(buffered)
	if len(others) > 0 {
		selected = append(others, selected...)
	}
	for i, file := range selected {
		listed := protocol.ListedFile{
			Path: file.Name, Target: file.Target, Mode: file.Mode, UID: file.UID, GID: file.GID, Size: file.Size,
			ModTime: file.ModTime.Unix(), Layer: uint32(file.Layer), IsCopyable: isCopyable(file),
			IsWhole: file.IsPlain && request.WithContents && i >= len(others),
		}
		err := encoder.Encode(&listed)
		if err == nil && listed.IsWhole {
			err = file.CopyTo(buffered, buffer)
		}
		if err != nil && ctx.Err() == nil {
			return srv.readFailed(request.Chain, err)
		} else if err != nil {
			return err
		}
	}
	return buffered.Flush()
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
