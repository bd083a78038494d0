package inputs

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

type texts = map[string]string

var project = texts{
	"src/a.c": "a", "src/b.c": "b", "src/build.rs": "script", "src/Makefile": "all:", "src/cc": "#!one",
	"src/link": "-> a.c", "src/.git/HEAD": "main", "src/.git/pack": "one",
}

// edited removes a file whose text is empty.
func edited(files, edits texts) texts {
	files = maps.Clone(files)
	maps.Copy(files, edits)
	maps.DeleteFunc(files, func(_, text string) bool { return text == "" })
	return files
}

// history is a mount's record over several builds. Each build begins 10 seconds after its checkout.
type history struct {
	*testing.T
	record     *Record
	base       *File
	command    Command
	isForCargo bool
}

func newHistory(t *testing.T, isForCargo bool) *history {
	h := &history{t, &Record{}, layer(t, nil, "pulled base", 50, texts{"usr/a.h": "a"}), 1, isForCargo}
	h.build(100, project)
	return h
}

func (h *history) checkout(second int64, files texts) View {
	return rootView(layer(h.T, h.base, fmt.Sprint("checkout ", second), second, files))
}

// step returns the earlier times by path.
func (h *history) step(second int64, view View) (_ map[string]int64, whyNone string) {
	changes := h.record.Compare(view, asIs)
	h.record.AddStep(Step{Command: h.command, Sessions: []string{fmt.Sprint(second)}, Time: second + 10}, &changes)
	times, whyNone := h.record.EarlierTimes(changes, h.isForCargo)
	h.record.Update(changes, min(second, changes.Oldest)-1) // as if the mount had been made older
	seconds := map[string]int64{}
	for name, earlier := range times {
		seconds[name] = earlier.Time
	}
	return seconds, whyNone
}

// build runs one step on a new daemon.
func (h *history) build(second int64, files texts) (_ map[string]int64, whyNone string) {
	h.record = Decode(h.record.Encode(asIs))
	return h.step(second, h.checkout(second, files))
}

func TestAnUnchangedFileGetsTheTimeOfItsFirstCheckout(t *testing.T) {
	h := newHistory(t, false)
	times, whyNone := h.build(200, edited(project, texts{"src/a.c": "edited"}))
	require.Empty(t, whyNone)
	require.Equal(t, map[string]int64{
		"/src": 100, "/src/b.c": 100, "/src/build.rs": 100, "/src/Makefile": 100, "/src/cc": 100, "/src/link": 100,
	}, times)

	times, _ = h.build(300, edited(project, texts{"src/a.c": "edited", "src/new.c": "new", "src/.git/pack": ""}))
	require.Subset(t, times, map[string]int64{"/src/a.c": 200, "/src/b.c": 100})
	require.NotContains(t, times, "/src")

	times, _ = h.build(400, edited(project, texts{"src/new.c": "new"}))
	require.Subset(t, times, map[string]int64{"/src": 300, "/src/new.c": 300})
	require.NotContains(t, times, "/src/a.c", "an edit that is undone is a change")
}

func TestALayerThatIsAHitNeedsNoHashes(t *testing.T) {
	h := newHistory(t, false)
	h.build(200, project)
	var hit Builder
	hit.Add("/", File{Type: unix.S_IFDIR})
	hit.Add("/src", File{Type: unix.S_IFDIR, Time: 200})
	hit.Add("/src/a.c", File{Type: unix.S_IFREG, Time: 200, Layer: "checkout 200"})
	h.isForCargo = true // the other files are gone
	times, _ := h.step(300, rootView(hit.Tree()))
	require.Equal(t, map[string]int64{"/src/a.c": 100}, times)
}

func TestWhatMakeDoesNotTrackLeavesFilesNew(t *testing.T) {
	otherBase := func(h *history) { h.base = layer(t, nil, "pulled other", 50, texts{"usr/a.h": "a"}) }
	for reason, c := range map[string]struct {
		edits  texts
		change func(*history)
	}{
		"did not run this command":       {change: func(h *history) { h.command++ }},
		`"/usr/a.h" comes from an image`: {change: otherBase},
		`"/src/Makefile" has changed`:    {edits: texts{"src/Makefile": "other:"}},
		`"/src/flags.mk" has changed`:    {edits: texts{"src/flags.mk": "new"}},
		`"/src/cc" has changed`:          {edits: texts{"src/cc": "#!two"}},
		`a name was removed from "/src"`: {edits: texts{"src/a.c": "", "src/renamed.c": "a"}},
	} {
		for _, isForCargo := range []bool{false, true} {
			h, files := newHistory(t, isForCargo), edited(project, c.edits)
			if c.change != nil {
				c.change(h)
			}
			times, whyNone := h.build(200, files)
			next, _ := h.build(300, files)
			require.EqualValues(t, 210, next["/src/build.rs"], reason)
			if isForCargo {
				require.EqualValues(t, 100, times["/src/b.c"], reason)
				require.NotContains(t, times, "/src/build.rs", reason)
			} else {
				require.Empty(t, times, reason)
				require.Contains(t, whyNone, reason)
				require.EqualValues(t, 210, next["/src/b.c"], "the step may have built nothing")
			}
		}
	}
}

func TestANewCommitLeavesOnlyBuildScriptsNew(t *testing.T) {
	times, _ := newHistory(t, true).build(200, edited(project, texts{"src/.git/pack": "two"}))
	require.Contains(t, times, "/src/a.c")
	require.NotContains(t, times, "/src/build.rs")
}

func TestAChangedSymlinkLeavesFilesNewEvenForCargo(t *testing.T) {
	h, files := newHistory(t, true), edited(project, texts{"src/link": "-> b.c"})
	times, whyNone := h.build(200, files)
	require.Empty(t, times)
	require.Contains(t, whyNone, `the symlink "/src/link"`)
	times, _ = h.build(300, files)
	require.EqualValues(t, 210, times["/src/b.c"])
}

func TestADoubtCoversFilesThatItsStepCannotSee(t *testing.T) {
	h := &history{T: t, record: &Record{}, command: 1}
	steps := func(second int64, makefile string) map[string]int64 {
		h.step(second, h.checkout(second, texts{"Makefile": makefile}))
		times, whyNone := h.step(second, h.checkout(second, texts{"Makefile": makefile, "a.c": "a"}))
		require.True(t, whyNone == "" || second == 100, whyNone)
		return times
	}
	steps(100, "one")
	require.Contains(t, steps(200, "one"), "/a.c")
	require.Empty(t, steps(300, "two"))
}

func TestOnlyTheLastBuildsCommandsAreKnown(t *testing.T) {
	h := newHistory(t, false)
	h.command = 2
	h.build(200, project)
	h.command = 1
	_, whyNone := h.build(300, project)
	require.Contains(t, whyNone, "did not run this command")
	h.command = 0
	h.build(400, project)
	_, whyNone = h.build(500, project)
	require.Contains(t, whyNone, "did not run this command", "an unknown command never matches")
}

func TestAMountPointIsNoNameOfItsDirectory(t *testing.T) {
	h := &history{T: t, record: &Record{}, command: 1}
	for second, files := range []texts{project, edited(project, texts{"src/new.c": "new"})} {
		view := h.checkout(int64(second+1)*100, files)
		view.Mount("/src/deep/target", nil, "", "")
		_, whyNone := h.step(int64(second+1)*100, view)
		require.Equal(t, second == 1, whyNone == "", whyNone)
	}
}

func TestAFileThatAStepReplacedIsNeverOlderThanThatStep(t *testing.T) {
	h, upper := newHistory(t, true), t.TempDir()
	require.NoError(t, os.Mkdir(upper+"/src", 0o755))
	require.NoError(t, os.WriteFile(upper+"/src/a.c", nil, 0o644))
	isChanged, err := h.record.NoteOverwritten(h.checkout(100, project), 0, upper, 150)
	require.NoError(t, err)
	require.True(t, isChanged)
	for _, second := range []int64{200, 300} {
		times, _ := h.build(second, project)
		require.Subset(t, times, map[string]int64{"/src/a.c": 150, "/src/b.c": 100})
	}
}

func TestAFileThatWasOlderThanTheMountIsKnownInALaterCheckout(t *testing.T) {
	h, files := newHistory(t, false), edited(project, texts{"src/a.c": "edited"})
	h.record.Update(h.record.Compare(h.checkout(200, files), asIs), 250)
	times, _ := h.build(300, files)
	require.EqualValues(t, 251, times["/src/a.c"])
}

func TestAChangeOfModeIsAChange(t *testing.T) {
	dir := t.TempDir()
	tree := func(name string, mode os.FileMode) View {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "tool"), nil, mode))
		require.NoError(t, os.Chmod(filepath.Join(dir, "tool"), mode))
		root, err := Directory{Path: dir, Layer: name, IsHashed: true, HasOnlyCopies: true}.On(t.Context(), nil)
		require.NoError(t, err)
		return rootView(root)
	}
	r := recordOf(tree("one", 0o644))
	require.Empty(t, r.Compare(tree("two", 0o644), asIs).OldestPath)
	require.Equal(t, "/tool", r.Compare(tree("two", 0o755), asIs).OldestPath)
}

func TestSeveralMountsShareTheLatestTime(t *testing.T) {
	one, two := Times{"/a": {Time: 1}, "/b": {Time: 5}, "/c": {Time: 1}}, Times{"/a": {Time: 2}, "/b": {Time: 3}}
	require.Equal(t, Times{"/a": {Time: 2}, "/b": {Time: 5}}, one.Shared(two))
}

func TestAPathIsLocatedInTheMountThatShowsIt(t *testing.T) {
	view := rootView(layer(t, nil, "base", 100, texts{"in/covered": "x", "alias": "-> in"}))
	view.Mount("/alias", layer(t, nil, "stage", 100, texts{"one/file": "1", "link": "-> one"}), "link", "stage")
	for name, want := range map[string]string{"/in/file": "1 /one/file", "/in": "1 /one", "/inner": "0 /inner"} {
		mount, inTree := view.Locate(name)
		require.Equal(t, want, fmt.Sprint(mount, " ", inTree))
	}
}
