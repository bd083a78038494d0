package index

import (
	"encoding/binary"
	"math"
)

// cursor reads varints and byte strings. After an error, every read returns a zero value.
type cursor struct {
	data     []byte
	position int
	err      error
}

func (c *cursor) rest() []byte { return c.data[c.position:] }

func (c *cursor) fail(err error) {
	if c.err == nil {
		c.err = err
	}
	c.position = len(c.data)
}

func (c *cursor) number(largest uint64) uint64 {
	value, n := binary.Uvarint(c.rest())
	if n <= 0 || value > largest {
		c.fail(malformed("a number is missing or out of range"))
		return 0
	}
	c.position += n
	return value
}

func (c *cursor) limited(what string, limit uint64) uint64 {
	if value := c.number(math.MaxUint64); c.isWithin(what, value, limit) {
		return value
	}
	return 0
}

// isWithin fails the cursor if a value exceeds its limit.
func (c *cursor) isWithin(what string, value, limit uint64) bool {
	err := checkLimit(what, value, limit)
	if err != nil {
		c.fail(err)
	}
	return err == nil
}

func (c *cursor) id() uint32 { return uint32(c.number(math.MaxUint32 - 1)) }

func (c *cursor) signed() int64 {
	zigzag := c.number(math.MaxUint64)
	return int64(zigzag>>1) ^ -int64(zigzag&1)
}

func (c *cursor) bytes() []byte {
	length := c.number(math.MaxUint64)
	if length > uint64(len(c.rest())) {
		c.fail(malformed("it is cut short"))
		return nil
	}
	b := c.rest()[:length]
	c.position += len(b)
	return b
}
