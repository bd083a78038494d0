package profiles

// A layer's access profile has one row of waves for each step that has read the layer.

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/util/varints"
)

const (
	stepsVersion = "v2:"
	// A chunk stays in a row until the step has run fullStrength times without reading it.
	fullStrength = 3
	// Each byte of a row has the chunk's wave in its low bits and the chunk's strength in its high bits.
	strengthShift = 5
	waveMask      = 1<<strengthShift - 1

	// lifetime is how long a row is kept after its step last ran.
	lifetime     = 30 * 24 * time.Hour
	maxRows      = 32
	maxRowsAlike = 4
	maxInflated  = 8 << 20
)

type row struct {
	// command is nil in a version 1 profile, which applies to every step.
	command Command
	lastRun int64 // Unix seconds
	chunks  []byte
}

// rows is sorted with the most recent run first.
type rows []row

func parse(profile string) (rows, error) {
	if strings.HasPrefix(profile, version) {
		waveOf, err := inflate(profile[len(version):], maxInflated)
		for i, wave := range waveOf {
			if wave != 0 {
				waveOf[i] = min(wave, fetch.LastWave) | 1<<strengthShift
			}
		}
		return rows{{chunks: waveOf}}, err
	}
	encoded, known := strings.CutPrefix(profile, stepsVersion)
	if !known {
		return nil, errors.New("this release does not know its version")
	}
	rest, err := inflate(encoded, maxInflated)
	if err != nil {
		return nil, err
	}
	var all rows
	text := varints.Reader{Rest: rest}
	count := text.Unsigned(maxInflated, "the number of chunks")
	for len(text.Rest) > 0 && len(all) < maxRows {
		head := text.Bytes(8 + 1)
		if text.Err != nil {
			break
		}
		r := row{lastRun: int64(binary.LittleEndian.Uint64(head)), command: make(Command, head[8])}
		_, _ = binary.Decode(text.Bytes(2*uint64(len(r.command))), binary.LittleEndian, []uint16(r.command)) // see text.Err
		r.chunks = text.Bytes(count)
		all = append(all, r)
	}
	return all, text.Err
}

// parseOrNone treats a damaged profile as empty. Only the replay of a profile reports the damage.
func parseOrNone(profile string) rows {
	if all, err := parse(profile); err == nil {
		return all
	}
	return nil
}

func (all rows) String() string {
	if len(all) == 0 {
		return ""
	} else if all[0].command == nil {
		return Encode(all[0].waves())
	}
	text := binary.AppendUvarint(nil, uint64(len(all[0].chunks)))
	for _, r := range all {
		longer := append(binary.LittleEndian.AppendUint64(text, uint64(r.lastRun)), byte(len(r.command)))
		longer, _ = binary.Append(longer, binary.LittleEndian, []uint16(r.command)) // words have a fixed size
		longer = append(longer, r.chunks...)
		if len(longer) <= maxInflated {
			text = longer
		}
	}
	return stepsVersion + deflate(text)
}

func (r row) waves() []byte {
	waveOf := bytes.Clone(r.chunks)
	for i := range waveOf {
		waveOf[i] = min(waveOf[i]&waveMask, fetch.LastWave)
	}
	return waveOf
}

// closest returns the row whose command is most similar to command, preferring the most recent in a tie. It
// returns an empty row if no command is similar.
func (all rows) closest(command Command) (best row) {
	likeness := leastLikeness
	for _, r := range all {
		if r.command == nil {
			return r
		} else if l := r.command.likeness(command); l > likeness {
			best, likeness = r, l
		}
	}
	return best
}

// trimmed keeps one row for each command. It keeps only a few rows for similar commands, so that a command that
// changes in every build does not push out the others.
func (all rows) trimmed() (kept rows) {
	slices.SortStableFunc(all, func(a, b row) int { return cmp.Compare(b.lastRun, a.lastRun) })
	for _, r := range all {
		alike, isSuperseded := 0, len(kept) > 0 && (r.command == nil || len(r.chunks) != len(kept[0].chunks))
		for _, later := range kept {
			isSuperseded = isSuperseded || slices.Equal(later.command, r.command)
			if later.command.likeness(r.command) > leastLikeness {
				alike++
			}
		}
		if !isSuperseded && alike < maxRowsAlike && len(kept) < maxRows {
			kept = append(kept, r)
		}
	}
	return kept
}

// capDates moves dates in the future back to now, and reports whether there were any. Otherwise a row from a
// machine whose clock is ahead would outrank newer runs and would not expire.
func (all rows) capDates(now time.Time) (changed bool) {
	for i := range all {
		if all[i].lastRun > now.Unix() {
			all[i].lastRun, changed = now.Unix(), true
		}
	}
	return changed
}

// ForStep returns a version 1 profile of what steps with a similar command have read. A damaged profile is
// returned unchanged.
func ForStep(profile string, command Command) string {
	all, err := parse(profile)
	if err != nil {
		return profile
	}
	return Encode(all.closest(command).waves())
}

// InferWarmed replaces each [fetch.Warmed] in seen, because a step's reads of a warmed chunk are not visible. Such a
// chunk counts as the nearest earlier chunk that was expected but not warmed. expected is zero for unexpected chunks.
func InferWarmed(seen, expected []byte) []byte {
	inferred, witness := bytes.Clone(seen), byte(fetch.ReadBefore)
	for i, wave := range seen {
		switch {
		case wave == fetch.Warmed && expected[i] == 0:
			inferred[i] = 0
		case wave == fetch.Warmed:
			inferred[i] = witness
		case expected[i] != 0:
			witness = wave
		}
	}
	return inferred
}

// Learn returns the profile updated with one run of a step. seen comes from [fetch.ReadsSince].
func Learn(profile string, command Command, seen []byte, now time.Time) string {
	all := parseOrNone(profile)
	expected := all.closest(command).chunks
	if len(expected) != len(seen) {
		expected = make([]byte, len(seen))
	}
	learnt := row{command: command, lastRun: now.Unix(), chunks: make([]byte, len(seen))}
	for i, wave := range InferWarmed(seen, expected) {
		switch {
		case wave == fetch.ReadBefore:
			learnt.chunks[i] = expected[i]
		case wave != 0:
			learnt.chunks[i] = wave | fullStrength<<strengthShift
		case expected[i]>>strengthShift > 1:
			learnt.chunks[i] = expected[i] - 1<<strengthShift
		}
	}
	all.capDates(now)
	others := slices.DeleteFunc(all, func(r row) bool { return r.command == nil || slices.Equal(r.command, command) })
	return slices.Insert(others, 0, learnt).trimmed().withoutEmpty().String()
}

// withoutEmpty removes empty rows. It keeps an empty row if its step would otherwise match the row of a similar step.
func (all rows) withoutEmpty() rows {
	isEmpty := func(r row) bool { return isZero(r.chunks) }
	filled := slices.DeleteFunc(slices.Clone(all), isEmpty)
	return slices.DeleteFunc(all, func(r row) bool { return isEmpty(r) && filled.closest(r.command).chunks == nil })
}

// Merge combines two profiles of one blob. If both have a row for the same command, the more recent row wins.
func Merge(known, imported string) string {
	if known == "" || imported == "" || known == imported {
		return cmp.Or(known, imported)
	}
	return slices.Concat(parseOrNone(known), parseOrNone(imported)).trimmed().String()
}

// ForExport removes the rows of steps that have not run for a long time. It then removes the oldest rows until
// the text is at most maxSize bytes.
func ForExport(profile string, maxSize int, now time.Time) string {
	all := parseOrNone(profile)
	hasExpired := func(r row) bool { return r.command != nil && now.Sub(time.Unix(r.lastRun, 0)) > lifetime }
	alive := slices.DeleteFunc(slices.Clone(all), hasExpired)
	if alive.capDates(now) || len(alive) != len(all) || len(all) == 0 {
		profile = alive.String()
	}
	for len(profile) > max(maxSize, 0) {
		alive = alive[:len(alive)*3/4]
		profile = alive.String()
	}
	return profile
}
