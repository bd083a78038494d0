package index

import "cmp"

// The nesting depths of entries and extended attributes in the JSON table, counting objects and arrays.
const (
	entryDepth = 3
	xattrDepth = 4
)

// tocCounter is a writer that scans a JSON table and fails once the table has too many entries or extended
// attributes. Decoding would reach the limit only after seconds, with all earlier entries in memory.
type tocCounter struct {
	entries, xattrs   uint64
	depth             int
	inString, escaped bool
}

func (c *tocCounter) Write(text []byte) (int, error) {
	for _, b := range text {
		switch {
		case c.escaped:
			c.escaped = false
		case b == '"':
			c.inString = !c.inString
		case c.inString:
			c.escaped = b == '\\'
		case b == '{' || b == '[':
			c.depth++
			if c.depth == entryDepth {
				c.entries++
			}
		case b == '}' || b == ']':
			c.depth--
		case b == ':' && c.depth == xattrDepth:
			c.xattrs++
		}
	}
	return len(text), cmp.Or(
		checkLimit("entries and chunks", c.entries, maxEntries), checkLimit("extended attributes", c.xattrs, maxXattrs))
}
