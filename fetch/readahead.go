package fetch

const (
	minWindow = 32 << 10
	maxWindow = 4 << 20
	// maxRequestsForReadAhead leaves the link to reads that a process waits for.
	maxRequestsForReadAhead = 4
)

// readAhead decides how much to fetch beyond what was asked for. Reading earns
// credit and fetching spends it, so a step that uses what arrives soon gets
// large windows, and one that does not wastes about as much as it reads.
type readAhead struct {
	touched       []bool
	used, fetched int64 // blob bytes
	requests      int   // under way
	// marks maps a chunk in a window to the chunk after that window. Reaching
	// it starts the next window, before anyone has to wait.
	marks map[int]int
}

func newReadAhead(chunks int) readAhead {
	return readAhead{touched: make([]bool, chunks), marks: map[int]int{}}
}

func (a *readAhead) window() int64 {
	const creditPerByteUsed = 2
	return min(max(creditPerByteUsed*a.used-a.fetched, minWindow), maxWindow)
}

func (a *readAhead) mark(at, next int) { a.marks[at] = next }

// touch records a read, and returns where to go on if it reached a mark.
func (a *readAhead) touch(i int, blobLength int64) (next int, reached bool) {
	if !a.touched[i] {
		a.touched[i] = true
		a.used += blobLength
	}
	next, reached = a.marks[i]
	delete(a.marks, i)
	return next, reached
}
