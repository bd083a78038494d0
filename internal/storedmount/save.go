package storedmount

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

// ErrTooLarge means that a cache mount exceeds its size limit, and that dropping individual files is not allowed.
var ErrTooLarge = errors.New("it is larger than its cap")

// SaveOptions says what is already stored, and what has happened since.
type SaveOptions struct {
	// Reusable lists packs, besides the tree's own, that may have some of the contents.
	Reusable []Pack
	Sources  Sources
	Known    *Known
	Reads    Reads
	// Inputs is the encoded record of what the mount's steps saw, if there is one.
	Inputs []byte

	// MaxSize limits the total size of the files. With MayTrim, the least recently used files are left out to fit, and
	// so are those that were last used before Expiry.
	MaxSize int64
	MayTrim bool
	Expiry  time.Time
	// PackSize limits the size of new packs. The contents of the Refused packs move to new ones.
	PackSize int64
	Refused  []digest.Digest
	// Salt gives a new pack a different digest than the same files had before. Otherwise a store that has a
	// corrupt blob with that digest would keep it.
	Salt time.Time
	// Scratch is an empty file that receives the new packs.
	Scratch *os.File
}

// Saved is a new state of a mount. Its name and times are not set.
type Saved struct {
	Stored
	// New has the blobs that were created for this state.
	New   map[digest.Digest]io.ReaderAt
	Known *Known
	// These count the files that were left out. A file is unfinished if a step was still writing to it.
	Expired, Trimmed, Unfinished int
	Damage                       *Damage
}

// Save stores a tree, and modifies it. It reads only the local extents that are not known.
func Save(ctx context.Context, t *Tree, options SaveOptions) (saved Saved, err error) {
	if _, size := t.Usage(); size > options.MaxSize && !options.MayTrim {
		return saved, ErrTooLarge
	} else if err := t.prepareToStore(); err != nil {
		return saved, err
	}
	t.Packs = slices.Clone(t.Packs)
	for _, pack := range options.Reusable {
		if !slices.ContainsFunc(t.Packs, func(p Pack) bool { return p.Digest == pack.Digest }) {
			t.Packs = append(t.Packs, pack)
		}
	}
	s := saving{SaveOptions: options, tree: t, damage: newDamage(), waves: map[*openPack][]byte{}}
	if s.packs, err = t.openPacks(ctx, options.Sources); err != nil {
		return saved, err
	}
	options.Known.apply(t, func(pack int) bool { return s.isReusable(s.packs[pack]) })
	if options.MayTrim {
		saved.Expired = t.expire(options.Expiry.Unix())
		saved.Trimmed = t.trim(options.MaxSize)
	}
	header := tar.Header{Mode: 0o600, ModTime: options.Salt.Truncate(time.Second)}
	s.writer = packWriter{scratch: options.Scratch, header: header, maxSize: options.PackSize}
	saved.Unfinished, err = s.writePacks(ctx)
	if err := s.writer.finish(err); err != nil {
		return saved, err
	}
	s.damage.Files = t.removeUnitsOf(s.damage.damaged)
	saved.Damage, saved.New = s.damage, s.listPacks()
	if len(t.Packs) > maxPacks {
		return saved, fmt.Errorf("it needs %d packs, and the limit is %d", len(t.Packs), maxPacks)
	}
	if t.dir != "" {
		saved.Known = newKnown(t.Packs)
		for f := range t.Root.Inodes() {
			saved.Known.add(stampOf(f), f)
		}
	}
	saved.Packs = t.Packs
	saved.Files, saved.Size = t.Usage()
	listing, stored, err := newListing(t.Root, options.Inputs)
	saved.Listing, saved.New[listing.Digest] = listing, bytes.NewReader(stored)
	return saved, err
}

// saving is one call of Save. An extent's Pack counts the old packs first, and then the new ones.
type saving struct {
	SaveOptions
	tree   *Tree
	packs  []*openPack
	waves  map[*openPack][]byte
	writer packWriter
	damage *Damage
}

func (s *saving) isReusable(p *openPack) bool {
	return p.chunks != nil && !slices.Contains(s.Refused, p.Digest)
}

func (s *saving) writePacks(ctx context.Context) (unfinished int, err error) {
	s.tree.findLive(s.packs)
	hasRead := s.Reads.areKnown(s.packs)
	changed, err := s.addLocalFiles(ctx, hasRead)
	if err != nil {
		return 0, err
	}
	unfinished = s.tree.removeUnitsOf(changed)
	s.tree.findLive(s.packs)
	for _, p := range s.packs {
		s.waves[p] = s.Reads.wavesOf(p, hasRead)
	}
	for _, p := range toMerge(s.packs, s.writer.weight, s.PackSize, func(p *openPack) bool { return !s.isReusable(p) }) {
		if err := s.merge(ctx, p); err != nil {
			return 0, err
		}
	}
	return unfinished, nil
}

// addLocalFiles gives all local extents a place in a pack. It returns the files that changed while they were read.
// With mayGuess, the next build is expected to read the small files that this one has written.
func (s *saving) addLocalFiles(ctx context.Context, mayGuess bool) (changed map[*writable.Inode]bool, _ error) {
	var files []localFile
	for path, f := range s.tree.Root.Files() {
		if slices.ContainsFunc(f.Extents, isLocal) {
			files = append(files, localFile{path, f})
		}
	}
	sortForReading(files)
	find, buffer, guessed := s.chunkFinder(), make([]byte, index.ChunkSize), int64(0)
	changed = map[*writable.Inode]bool{}
	for _, f := range files {
		extents := slices.DeleteFunc(slices.Clone(f.Extents), isLocal)
		isSmall := SizeOf(f.Inode)-SizeOf(&writable.Inode{Extents: extents}) <= largeFile
		err := s.tree.readLocal(f.path, f.Inode, buffer, func(offset int64, piece []byte) (err error) {
			e, isFound := find(piece)
			if !isFound {
				var wave byte
				if mayGuess && isSmall && guessed < maxGuessedBytes {
					wave, guessed = fetch.LastWave, guessed+int64(len(piece))
				}
				e, err = s.add(piece, wave)
			}
			e.Offset = offset
			extents = append(extents, e)
			return cmp.Or(err, context.Cause(ctx))
		})
		if errors.Is(err, errChanged) {
			changed[f.Inode] = true
		} else if err != nil {
			return nil, err
		}
		slices.SortFunc(extents, func(a, b writable.Extent) int { return cmp.Compare(a.Offset, b.Offset) })
		f.Extents = extents
	}
	return changed, nil
}

func (s *saving) add(piece []byte, wave byte) (writable.Extent, error) {
	pack, chunk, err := s.writer.add(piece, wave)
	return writable.Extent{Size: int64(len(piece)), Pack: int32(len(s.packs)) + pack, Chunk: chunk}, err
}

// chunkFinder returns a function that finds a piece of a file in the old packs, under any name.
func (s *saving) chunkFinder() func(piece []byte) (writable.Extent, bool) {
	type place struct{ pack, chunk int32 }
	bySize, isSorted := map[int][]place{}, map[int]bool{}
	for pack, p := range s.packs {
		for i := 0; s.isReusable(p) && i < len(p.chunks); i++ {
			size := int(p.chunks[i].Size)
			bySize[size] = append(bySize[size], place{int32(pack), int32(i)})
		}
	}
	digestAt := func(at place) []byte { return s.packs[at.pack].chunks[at.chunk].SHA256[:] }
	compare := func(at place, sum []byte) int { return bytes.Compare(digestAt(at), sum) }
	return func(piece []byte) (writable.Extent, bool) {
		places := bySize[len(piece)]
		if len(places) == 0 {
			return writable.Extent{}, false
		} else if !isSorted[len(piece)] {
			slices.SortFunc(places, func(a, b place) int { return cmp.Or(compare(a, digestAt(b)), cmp.Compare(a.pack, b.pack)) })
			isSorted[len(piece)] = true
		}
		sum := sha256.Sum256(piece)
		if i, isFound := slices.BinarySearchFunc(places, sum[:], compare); isFound {
			return writable.Extent{Size: int64(len(piece)), Pack: places[i].pack, Chunk: places[i].chunk}, true
		}
		return writable.Extent{}, false
	}
}

// merge moves the live extents of an old pack to the new ones.
func (s *saving) merge(ctx context.Context, p *openPack) error {
	var last, moved writable.Extent
	return s.damage.read(ctx, p, p.live, func(e liveExtent, data []byte) (err error) {
		if compareByPlace(e, liveExtent{Extent: &last}) != 0 {
			moved, err = s.add(data, s.waves[p][e.Chunk])
		}
		last, moved.Offset = *e.Extent, e.Offset
		*e.Extent = moved
		return err
	})
}

// listPacks leaves the tree only the packs that it uses, with their new profiles. It returns the bytes of the new packs.
func (s *saving) listPacks() map[digest.Digest]io.ReaderAt {
	all := make([]newPack, 0, len(s.packs)+len(s.writer.done))
	for _, p := range s.packs {
		all = append(all, newPack{Pack: p.Pack, waves: s.waves[p]})
	}
	all = append(all, s.writer.done...)
	isUsed := make([]bool, len(all))
	for f := range s.tree.Root.Inodes() {
		for _, e := range f.Extents {
			isUsed[e.Pack] = true
		}
	}
	made, numbers := map[digest.Digest]io.ReaderAt{}, make([]int32, len(all))
	s.tree.Packs = nil
	for i, p := range all {
		if !isUsed[i] {
			continue
		} else if p.bytes != nil {
			made[p.Digest] = p.bytes
		}
		p.Profile, numbers[i] = profiles.Encode(p.waves), int32(len(s.tree.Packs))
		s.tree.Packs = append(s.tree.Packs, p.Pack)
	}
	for f := range s.tree.Root.Inodes() {
		for i, e := range f.Extents {
			f.Extents[i].Pack = numbers[e.Pack]
		}
	}
	return made
}
