package index

import "cmp"

// The depths of a table's values, counting objects and arrays.
const (
	entryDepth = 3
	xattrDepth = 4
)

// tocCounter is written a JSON table, and fails once that lists too much. Decoding
// would find out only after seconds, and with all before it in memory.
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
			if c.depth++; c.depth == entryDepth {
				c.entries++
			}
		case b == '}' || b == ']':
			c.depth--
		case b == ':' && c.depth == xattrDepth:
			c.xattrs++
		}
	}
	return len(text), cmp.Or(checkLimit("entries and chunks", c.entries, maxEntries), checkLimit("extended attributes", c.xattrs, maxXattrs))
}
