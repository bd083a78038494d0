package inputs

import (
	"encoding/hex"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func asIs(s Source) Source { return s }

// layer returns what is visible after a layer is put on lower. All its files, and its directories, have one time.
func layer(t *testing.T, lower *File, name string, second int64, files map[string]string) *File {
	dir := t.TempDir()
	for path, text := range files {
		path = filepath.Join(dir, path)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		if target, isLink := strings.CutPrefix(text, "-> "); isLink {
			require.NoError(t, os.Symlink(target, path))
		} else if strings.HasPrefix(text, "#!") {
			require.NoError(t, os.WriteFile(path, []byte(text), 0o755))
		} else {
			require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
		}
	}
	date := unix.NsecToTimespec(second * int64(time.Second))
	require.NoError(t, filepath.WalkDir(dir, func(path string, _ os.DirEntry, _ error) error {
		return unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{date, date}, unix.AT_SYMLINK_NOFOLLOW)
	}))
	tree, err := Directory{Path: dir, Layer: name, IsHashed: !strings.HasPrefix(name, "pulled")}.On(t.Context(), lower)
	require.NoError(t, err)
	return tree
}

func rootView(tree *File) (v View) {
	v.Mount("", tree, "", "")
	return v
}

// recordOf goes through the encoding, as between two daemons.
func recordOf(views ...View) *Record {
	var r Record
	for _, v := range views {
		r.Update(r.Compare(v, asIs), 0)
	}
	return Decode(r.Encode(asIs))
}

func TestTheOldestChangedFileIsFound(t *testing.T) {
	type files = map[string]string
	base := layer(t, nil, "pulled base", 100, files{"usr/a.h": "a", "usr/b.h": "b", "src/hidden": "old", "gone/deep/file": "x"})
	sources := files{"src/main.c": "one", "src/hidden": "new", "src/link": "-> /usr/a.h", ".wh.gone": ""}
	with := func(name, text string) files {
		changed := files{name: text}
		for other, text := range sources {
			if other != name {
				changed[other] = text
			}
		}
		if text == "absent" {
			delete(changed, name)
		}
		return changed
	}
	recorded := recordOf(rootView(layer(t, base, "first", 500, sources)))
	for name, c := range map[string]struct {
		tree   *File
		oldest int64
	}{
		"the same layer":                    {layer(t, base, "first", 500, sources), Never},
		"the same files, newer":             {layer(t, base, "second", 600, sources), Never},
		"the same files, older":             {layer(t, base, "second", 400, sources), 400},
		"the same files, not hashed":        {layer(t, base, "pulled second", 600, sources), 600},
		"other content of one size and age": {layer(t, base, "second", 500, with("src/main.c", "two")), 500},
		"a new file":                        {layer(t, base, "second", 600, with("src/new.c", "x")), 600},
		"a file fewer":                      {layer(t, base, "second", 600, with("src/main.c", "absent")), 600},
		"a file that was hidden":            {layer(t, base, "second", 600, with("src/hidden", "absent")), 100},
		"a directory that was deleted":      {layer(t, base, "second", 600, with(".wh.gone", "absent")), 100},
		"a link to another old file":        {layer(t, base, "second", 600, with("src/link", "-> ../usr/b.h")), 100},
		"another base":                      {layer(t, layer(t, nil, "pulled other", 200, files{"usr/a.h": "a"}), "first", 500, sources), 200},
	} {
		require.Equal(t, c.oldest, recorded.Compare(rootView(c.tree), asIs).Oldest, name)
	}
}

func TestAMountShowsOnlyItsSelection(t *testing.T) {
	root := layer(t, nil, "pulled base", 100, map[string]string{"in/covered": "x", "alias": "-> in"})
	stage := layer(t, nil, "pulled stage", 200, map[string]string{"one/file": "1", "two/file": "2"})
	view := func(dest, selector string) View {
		v := rootView(root)
		v.Mount(dest, stage, selector, "stage")
		return v
	}
	recorded := recordOf(view("/in", "one"))
	require.EqualValues(t, Never, recorded.Compare(view("/alias", "one"), asIs).Oldest)
	require.Equal(t, "/in/file", recorded.Compare(view("/in", "two"), asIs).OldestPath)
	require.EqualValues(t, 100, recorded.Compare(rootView(root), asIs).Oldest)
}

func TestAFileStaysChangedUntilItIsNewerThanTheMount(t *testing.T) {
	one := rootView(layer(t, nil, "one", 500, map[string]string{"main.c": "one"}))
	two := rootView(layer(t, nil, "two", 500, map[string]string{"main.c": "two"}))
	r := recordOf(one)
	r.Update(r.Compare(two, asIs), 500)
	require.EqualValues(t, 500, r.Compare(one, asIs).Oldest)
	require.EqualValues(t, 500, r.Compare(two, asIs).Oldest)
	r.Update(r.Compare(two, asIs), 499)
	require.EqualValues(t, Never, r.Compare(two, asIs).Oldest)
}

func TestALayerIsRecognizedByItsLaterName(t *testing.T) {
	files := map[string]string{"file": "x"}
	r := recordOf(rootView(layer(t, nil, "pulled snapshot", 500, files)))
	exported := r.Encode(func(s Source) Source { return Source{"pulled digest", "", s.Place} })
	require.EqualValues(t, Never, Decode(exported).Compare(rootView(layer(t, nil, "pulled digest", 500, files)), asIs).Oldest)
}

const frozen = "01049da4f1a4d0b92201896d1a27bcbe01a4009ca5879ecc490307736f7572636573000d326f667539337232376878326c77" +
	"92c3ad3540bb80e80794daf5f3c4ac04019333e1eca20960d900d79ab68791d814040b70756c6c65642062617365000d326f667539337232376878326c"

func frozenView(t *testing.T) View {
	base := layer(t, nil, "pulled base", 100, map[string]string{"usr/a.h": "a", "link": "-> usr"})
	return rootView(layer(t, base, "sources", 500, map[string]string{"main.c": "one"}))
}

func TestVersion1StillOpens(t *testing.T) {
	text, err := hex.DecodeString(frozen)
	require.NoError(t, err)
	require.EqualValues(t, Never, Decode(text).Compare(frozenView(t), asIs).Oldest)
	for end := range text {
		require.Empty(t, Decode(text[:end]).entries, "a damaged record knows nothing")
	}
}

const frozenVersion2 = "02b009f80ac00c019df1b5c99df6a2b356049da4f1a4d0b92201896d1a27bcbe01a4c801009ca5879ecc490307736f757263" +
	"6573000d326f667539337232376878326c7792c3ad3540bb80e807880e94daf5f3c4ac04019333e1eca20960d9c80100d79a" +
	"b68791d814040b70756c6c65642062617365000d326f667539337232376878326c"

func TestVersion2StillOpens(t *testing.T) {
	r := recordOf(frozenView(t))
	r.commands, r.doubted = []Command{CommandOf([]string{"make"}, []string{"A=b"})}, [doubtKinds]int64{600, 700, 800}
	e := r.entries[hashOfPath([]byte("/main.c"))]
	e.overwritten = 900
	r.entries[hashOfPath([]byte("/main.c"))] = e
	require.Equal(t, frozenVersion2, hex.EncodeToString(r.Encode(asIs)))
	text, err := hex.DecodeString(frozenVersion2)
	require.NoError(t, err)
	require.Equal(t, r, Decode(text))
	for end := range text {
		require.Zero(t, *Decode(text[:end]), "a damaged record knows nothing")
	}
}

func FuzzRecord(f *testing.F) {
	for _, version := range []string{frozen, frozenVersion2} {
		text, _ := hex.DecodeString(version)
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		once := Decode(text).Encode(asIs)
		require.Equal(t, once, Decode(once).Encode(asIs))
	})
}
