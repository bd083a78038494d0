package images

import (
	"archive/tar"
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

// Room is the space that a file or a directory takes.
type Room struct {
	Path  string `json:"path"`
	Files int    `json:"files"`
	Size  int64  `json:"size"`
	// StoredSize is their compressed size. Where files are compressed together, each gets a share by its size.
	StoredSize int64 `json:"storedSize"`
	// UnreadSize is the part of StoredSize that no access profile lists as read.
	UnreadSize int64 `json:"unreadSize"`
	// Layer and Step are set for a single file.
	Layer int    `json:"layer,omitempty"`
	Step  string `json:"step,omitempty"`
}

func (r *Room) add(more Room) {
	r.Files, r.Size = r.Files+more.Files, r.Size+more.Size
	r.StoredSize, r.UnreadSize = r.StoredSize+more.StoredSize, r.UnreadSize+more.UnreadSize
}

// Usage says what takes the room in a source.
type Usage struct {
	Total       Room   `json:"total"`
	Directories []Room `json:"directories"`
	Files       []Room `json:"files"`
	// HasReads is false if no build has recorded what it read. Every UnreadSize is then zero.
	HasReads bool `json:"hasReads"`
	// Sizes and CacheMounts cover the whole source.
	Sizes       Sizes            `json:"sizes"`
	CacheMounts []InspectedMount `json:"cacheMounts,omitempty"`
}

// MeasureUsage returns the count largest directories and files at or below dir. Unless options choose a chain, it covers
// every layer. It goes by layers and not by the merged tree, since a file that a later step deletes still takes room.
func MeasureUsage(
	ctx context.Context, location, dir string, count int, cache *fetch.Cache, options OpenOptions,
) (usage Usage, _ error) {
	source, err := list(ctx, location, options.Platform)
	if err != nil {
		return usage, err
	}
	usage = Usage{Total: Room{Path: path.Join("/", dir)}, Directories: []Room{}, Files: []Room{}, Sizes: sizesOf(source.layers)}
	if usage.CacheMounts, err = inspectMounts(ctx, source.layers); err != nil {
		return usage, err
	}
	var files []Room
	if options.Mount == "" {
		files, usage.HasReads, err = filesOfLayers(ctx, source, cache, options)
	} else {
		files, usage.HasReads, err = filesOfMount(ctx, source, options.Mount)
	}
	if err != nil {
		return usage, err
	}
	for _, file := range files {
		if top := usage.Total.Path; top == "/" || file.Path == top || strings.HasPrefix(file.Path, top+"/") {
			usage.Files = append(usage.Files, file)
			usage.Total.add(file)
		}
	}
	if top := usage.Total.Path; usage.Total.Files == 0 && top != "/" {
		return usage, fmt.Errorf("%s has no file at or below %s; symlinks in that path are not followed", source.name, top)
	}
	usage.Directories = append(usage.Directories, largest(directoriesOf(usage.Files, usage.Total.Path), count)...)
	usage.Files = largest(usage.Files, count)
	return usage, nil
}

func filesOfMount(ctx context.Context, source contents, name string) (_ []Room, hasReads bool, _ error) {
	mount, err := openMount(ctx, source.layers, name)
	if err != nil {
		return nil, false, err
	}
	return mount.files(ctx)
}

func filesOfLayers(ctx context.Context, source contents, cache *fetch.Cache, options OpenOptions) (_ []Room, hasReads bool, err error) {
	steps, chosen := stepsOf(source), slices.DeleteFunc(slices.Clone(source.layers), func(l layer) bool { return !l.isOfStep() })
	if options.Top != "" {
		if chosen, err = chooseChain(source, steps, options); err != nil {
			return nil, false, fmt.Errorf("%s: %w", source.name, err)
		}
	}
	hasReads = slices.ContainsFunc(source.layers, func(l layer) bool { return l.isOfStep() && chunked.ProfileOf(l.Descriptor) != "" })
	byLayer, isListed := make([][]Room, len(chosen)), map[digest.Digest]bool{}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelRequests)
	for i, l := range chosen {
		if isListed[l.Digest] { // a blob that several chains have is stored once
			continue
		}
		isListed[l.Digest] = true
		group.Go(func() (err error) {
			byLayer[i], err = l.files(ctx, hasReads, cache, options.Progress)
			step := nameOfLayer(steps, l.number)
			for n := range byLayer[i] {
				byLayer[i][n].Layer, byLayer[i][n].Step = l.number, step
			}
			return err
		})
	}
	err = group.Wait()
	return slices.Concat(byLayer...), hasReads, err
}

func largest(all []Room, count int) []Room {
	slices.SortFunc(all, func(a, b Room) int {
		return cmp.Or(cmp.Compare(b.StoredSize, a.StoredSize), cmp.Compare(a.Path, b.Path), cmp.Compare(a.Layer, b.Layer))
	})
	return all[:min(len(all), count)]
}

// directoriesOf adds up the directories below top. It leaves out a directory that one subdirectory nearly fills,
// so that /usr, /usr/local and /usr/local/go do not take three rows.
func directoriesOf(files []Room, top string) []Room {
	dirs := map[string]Room{}
	for _, file := range files {
		for name := path.Dir(file.Path); len(name) > len(top); name = path.Dir(name) {
			dir := dirs[name]
			dir.add(file)
			dir.Path = name
			dirs[name] = dir
		}
	}
	shown := maps.Clone(dirs)
	for name, dir := range dirs {
		if dir.StoredSize*10 >= dirs[path.Dir(name)].StoredSize*9 {
			delete(shown, path.Dir(name))
		}
	}
	return slices.Collect(maps.Values(shown))
}

// files lists a layer's regular files. It downloads a layer that has no usable index.
func (l layer) files(ctx context.Context, withUnread bool, cache *fetch.Cache, progress *Progress) ([]Room, error) {
	opened, err := fs.OpenLayer(ctx, l.name, l.source, l.index, cache)
	if l.needsDownload(err) {
		return l.downloadedFiles(ctx, cache, progress)
	} else if err != nil {
		return nil, err
	}
	defer opened.Close()
	listed := opened.Chunks().Index
	waveOf, err := profiles.Decode(chunked.ProfileOf(l.Descriptor), len(listed.Chunks))
	if err != nil { // a build ignores a damaged profile too
		waveOf = make([]byte, len(listed.Chunks))
	}
	var files []Room
	for _, entry := range listed.Entries {
		if entry.Type != tar.TypeReg || strings.HasPrefix(path.Base(entry.Name), ".wh.") {
			continue
		}
		file := Room{Path: path.Join("/", entry.Name), Files: 1, Size: entry.Size}
		offset, rest := int64(entry.ChunkOffset), entry.Size
		for i := entry.FirstChunk; i < entry.EndChunk; i++ {
			chunk := listed.Chunks[i]
			held := min(int64(chunk.Size)-offset, rest)
			stored := int64(chunk.BlobLength) * held / max(int64(chunk.Size), 1)
			file.StoredSize, offset, rest = file.StoredSize+stored, 0, rest-held
			if withUnread && waveOf[i] == 0 {
				file.UnreadSize += stored
			}
		}
		files = append(files, file)
	}
	return files, nil
}

// downloadedFiles counts nothing as unread, because a build downloads such a layer whole.
func (l layer) downloadedFiles(ctx context.Context, cache *fetch.Cache, progress *Progress) (files []Room, _ error) {
	opened, err := l.download(ctx, cache, progress)
	if err != nil {
		return nil, err
	}
	defer opened.close()
	tree, err := fs.Merge([]*fs.Layer{opened.Layer})
	if err != nil {
		return nil, err
	}
	selected, err := tree.Select("/", false)
	var total int64
	for _, file := range selected {
		if file.Mode&unix.S_IFMT == unix.S_IFREG {
			files, total = append(files, Room{Path: file.Name, Files: 1, Size: file.Size}), total+file.Size
		}
	}
	for i := range files {
		files[i].StoredSize = int64(float64(l.Size) * float64(files[i].Size) / float64(max(total, l.Size, 1)))
	}
	return files, err
}
