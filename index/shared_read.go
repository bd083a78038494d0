package index

import (
	"crypto/sha256"
	"hash"
	"math"
)

// frames parses the list of frames, which comes before the entries in a table whose files share frames.
func (p *rowParser) frames() {
	dataEnd := p.index.Ref.BlobSize - p.index.Ref.TailSize
	for len(p.digests) >= sha256.Size && p.err == nil {
		chunk := Chunk{BlobOffset: p.lastBlobEnd, Size: int32(p.number(uint64(p.chunkSize)))}
		p.addChunk(chunk, dataEnd)
	}
}

// sharedContent finds a file's frames from the file's offset in the tar.
func (p *rowParser) sharedContent(e *Entry) {
	const maxTarSize = maxChunks * maxChunkSize
	e.Size = int64(p.number(maxTarSize))
	if e.Size == 0 {
		return
	}
	chunks := p.index.Chunks
	p.inFrame += int64(p.number(maxTarSize))
	for p.frame < len(chunks) && p.inFrame >= int64(chunks[p.frame].Size) {
		p.inFrame -= int64(chunks[p.frame].Size)
		p.frame++
	}
	e.FirstChunk, e.ChunkOffset = int32(p.frame), int32(min(p.inFrame, math.MaxInt32))
	if p.frame < len(chunks) && p.inFrame+e.Size <= int64(chunks[p.frame].Size) {
		e.EndChunk, p.inFrame = e.FirstChunk+1, p.inFrame+e.Size
		return
	}
	var covered int64
	for ; p.frame < len(chunks) && covered < e.Size && chunks[p.frame].Size > 0; p.frame++ {
		chunks[p.frame].FileOffset = covered
		covered += int64(chunks[p.frame].Size)
	}
	e.EndChunk = int32(p.frame)
	if p.inFrame != 0 || covered != e.Size {
		p.fail(malformed("a file neither lies in one frame nor fills its frames"))
	}
}

// tarPlaces computes where files start in the tar. Calls to startOf must come in tar order.
type tarPlaces struct {
	chunk int32
	start int64
}

func (t *tarPlaces) startOf(chunks []Chunk, file Entry) int64 {
	for ; t.chunk < file.FirstChunk; t.chunk++ {
		t.start += int64(chunks[t.chunk].Size)
	}
	return t.start + int64(file.ChunkOffset)
}

// frameChecker is a writer that verifies that the tar written to it is exactly the concatenation of the chunks.
type frameChecker struct {
	unseen  []Chunk
	hash    hash.Hash
	hashed  int32
	differs bool
}

func (c *frameChecker) Write(p []byte) (int, error) {
	rest := p
	for len(c.unseen) > 0 && !c.differs {
		n := min(len(rest), int(c.unseen[0].Size-c.hashed))
		c.hash.Write(rest[:n])
		rest, c.hashed = rest[n:], c.hashed+int32(n)
		if c.hashed < c.unseen[0].Size {
			break
		}
		c.differs = [sha256.Size]byte(c.hash.Sum(nil)) != c.unseen[0].SHA256
		c.unseen, c.hashed = c.unseen[1:], 0
		c.hash.Reset()
	}
	c.differs = c.differs || len(rest) > 0
	return len(p), nil
}

func (c *frameChecker) verdict() error {
	_, _ = c.Write(nil) // checks any empty chunks at the end
	if c.differs || len(c.unseen) > 0 {
		return malformed("its chunks do not add up to the tar")
	}
	return nil
}
