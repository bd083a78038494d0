package fs_test

import (
	"archive/tar"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/sys/userns"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

const (
	accessACL    = "system.posix_acl_access"
	defaultACL   = "system.posix_acl_default"
	selinuxLabel = "system_u:object_r:container_file_t:s0\x00"
	imaHash      = "\x04\x04" + "0123456789abcdef0123456789abcdef"
)

// aclOf encodes an ACL from rules in getfacl's format, users first. It adds rules that give the owner full
// access, and the owning group and others read access.
func aclOf(named ...string) string {
	value := binary.LittleEndian.AppendUint32(nil, 2)
	add := func(tag, permissions uint16, id uint32) {
		value = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint16(value, tag), permissions), id)
	}
	addNamed := func(kind string, tag uint16) {
		for _, rule := range named {
			if fields := strings.Split(rule, ":"); fields[0] == kind {
				id, _ := strconv.ParseUint(fields[1], 10, 32)
				permissions, _ := strconv.ParseUint(strings.NewReplacer("-", "0", "r", "1", "w", "1", "x", "1").Replace(fields[2]), 2, 3)
				add(tag, uint16(permissions), uint32(id))
			}
		}
	}
	add(0x01, 7, 0)
	addNamed("user", 0x02)
	add(0x04, 4, 0)
	addNamed("group", 0x08)
	if len(named) > 0 {
		add(0x10, 7, 0)
	}
	add(0x20, 4, 0)
	return string(value)
}

func globalHeader(name string) harness.TarEntry {
	return harness.TarEntry{Header: tar.Header{Typeflag: tar.TypeXGlobalHeader, Name: name, PAXRecords: map[string]string{"comment": "a commit"}}}
}

func TestEntriesOfRealBaseImagesAreExactAndAccepted(t *testing.T) {
	dir, symlink := harness.Dir, harness.Symlink
	fromBuildah := entries{
		withXattr(withXattr(dir("etc", 0o755), "user.overlay.origin", ""), "user.overlay.impure", "y"), withXattr(file("etc/hosts"), "user.overlay.origin", ""),
		withXattr(dir("new", 0o755), "user.overlay.opaque", "y"), withXattr(dir("moved", 0o755), "user.overlay.redirect", "/etc"),
	}
	labelled := entries{withXattr(dir("d", 0o755), "security.selinux", selinuxLabel), withXattr(symlink("l", "d"), "security.selinux", selinuxLabel)}
	journal := withXattr(withXattr(dir("journal", 0o2755), accessACL, aclOf("group:4:r-x")), defaultACL, aclOf("group:4:r-x"))
	mergedUsr := entries{dir("usr", 0o755), dir("usr/lib", 0o750), dir("usr/lib/sub", 0o710), symlink("usr/lib64", "lib"), symlink("lib64", "usr/lib64"), symlink("abs", "/lib64")}
	underLinks := entries{file("lib64/ld.so"), file("lib64/sub/f"), dir("abs/new", 0o700), file("abs/new/f"), special(tar.TypeLink, "hard", "abs/new/f")}
	cases := map[string][]entries{
		"overlayfs's bookkeeping": {fromBuildah, {file("new/kept"), file("etc/more")}, fromBuildah},
		"ACLs": {
			{journal, file("journal/inherits"), symlink("journal/l", "x"), file("journal/implied/f"), withXattr(file("plain"), accessACL, aclOf())},
			{file("journal/implied/later"), file("journal/deeper/f"), withXattr(file("own"), accessACL, aclOf("user:7:rw-"))},
			{dir("journal", 0o700), special(tar.TypeFifo, "journal/pipe", ""), withXattr(file("journal/none"), accessACL, "")},
		},
		"global headers":            {{globalHeader("pax_global_header"), file("a"), file("b")}, {globalHeader("/tmp/GlobalHead.1"), globalHeader("b"), file("c")}},
		"under its own symlinks":    {append(mergedUsr[:len(mergedUsr):len(mergedUsr)], underLinks...)},
		"under a lower one's links": {mergedUsr, underLinks},
	}
	if label := (index.Xattr{Name: "security.selinux", Value: selinuxLabel}); canSet(t, label) {
		cases["SELinux labels"] = []entries{labelled, {file("d/f")}, labelled}
	}
	if canSet(t, index.Xattr{Name: "security.ima", Value: imaHash}) {
		cases["IMA hashes"] = []entries{{withXattr(file("a"), "security.ima", imaHash)}, {withXattr(file("b"), "security.ima", imaHash)}}
	}
	for name, layers := range cases {
		for _, ways := range [][]way{{lazy, lazy, lazy}, {streamed, streamed, streamed}, {native, lazy, lazy}, {lazy, native, lazy}} {
			t.Run(fmt.Sprint(name, ways), func(t *testing.T) {
				stack := lazily(layers...)
				for i := range stack {
					stack[i].way = ways[i]
				}
				c := requireSameAsExtracted(t, stack...)
				require.Empty(t, c.declined)
				require.Equal(t, ways[0], c.compared[0].way, "its index was not used")
			})
		}
	}
}

func canSet(t *testing.T, xattr index.Xattr) bool {
	return unix.Setxattr(t.TempDir(), xattr.Name, []byte(xattr.Value), 0) == nil
}

// runIn runs a script in dir as a user who has no supplementary groups.
func runIn(t *testing.T, dir string, user uint32, script string) string {
	t.Helper()
	fd, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0) // the user has no permission to reach dir by its path
	require.NoError(t, err)
	root := os.NewFile(uintptr(fd), dir)
	defer root.Close()
	command := exec.Command("/bin/sh", "-c", "cd -P /proc/self/fd/3 && exec 2>&1 && "+script+"; true")
	command.ExtraFiles, command.SysProcAttr = []*os.File{root}, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user, Gid: user}}
	output, err := harness.Output(command)
	require.NoError(t, err)
	return output
}

func TestACLsGrantAndDeny(t *testing.T) {
	c := requireSameAsExtracted(t, lazily(entries{
		withXattr(harness.File("granted", 0o640, []byte("for 7\n")), accessACL, aclOf("user:7:r--")),
		withXattr(harness.File("denied", 0o644, []byte("not for 7\n")), accessACL, aclOf("user:7:---")),
		withXattr(withXattr(harness.Dir("shared", 0o770), accessACL, aclOf("group:7:rwx")), defaultACL, aclOf("user:8:r--")),
	})...)
	require.Empty(t, c.declined)
	const script = "cat granted denied; echo made > shared/new && cat shared/new"
	want := runIn(t, c.extracted, 7, script)
	require.Equal(t, "for 7\ncat: denied: Permission denied\nmade\n", want)
	require.Equal(t, want, runIn(t, c.mounted, 7, script))
	require.Equal(t, runIn(t, c.extracted, 8, script), runIn(t, c.mounted, 8, script))
	require.Equal(t, dump(t, c.extracted), dump(t, c.mounted))
}

func TestInodeFlagsAreThoseOnDisk(t *testing.T) {
	c := mountBothWays(t, lazily(entries{harness.Dir("d", 0o755), file("d/read"), file("d/written"), file("d/flagged")})...)
	const script = "lsattr -d d; lsattr -p d/read; echo more >> d/written; chattr +d d/flagged; lsattr d/*"
	want := runIn(t, c.extracted, 0, script)
	require.NotContains(t, want, "attr:")
	require.Equal(t, want, runIn(t, c.mounted, 0, script))
}

func TestLayersStandOnWhatAStepLeft(t *testing.T) {
	layer, _ := (&servedLayer{entries{file("d/old"), file("e/old"), file("f")}, ours, lazy}).open(t)
	tree, err := fs.Stack(nil, layer)
	require.NoError(t, err)
	lowers, root := []string{serve(t, tree, fs.MountOptions{}), t.TempDir()}, t.TempDir()
	require.NoError(t, mount.All(overlayOf(t, lowers[:1], lowers[1]), root))
	require.Empty(t, runIn(t, root, 0, "echo more >> d/old; rm -r e f; mkdir e; mkfifo e/pipe"))
	require.NoError(t, unix.Setxattr(root+"/d", defaultACL, []byte(aclOf("user:7:r--")), 0))
	if !userns.RunningInUserNS() {
		require.NoError(t, unix.Setxattr(root+"/d", "trusted.note", []byte("not inherited"), 0))
	}
	require.NoError(t, unix.Unmount(root, 0))

	tree, err = fs.Extracted(tree, lowers[1])
	require.NoError(t, err)
	layer, blob := (&servedLayer{entries{file("d/new"), file("e/.wh.pipe"), file("e/.wh.old"), file("f")}, ours, lazy}).open(t)
	tree, err = fs.Stack(tree, layer)
	require.NoError(t, err)
	extracted, err := extractWithContainerd(t, lowers, ours.mediaType, blob)
	require.NoError(t, err)
	want := dump(t, containerRoot(t, append(lowers[:2:2], extracted)))
	require.Regexp(t, `"d/new" .*`+accessACL, want)
	require.Equal(t, want, dump(t, containerRoot(t, append(lowers, serve(t, tree, fs.MountOptions{})))))
}

// This test puts most entries under several symlinks, which TestRandomStacksAreExact rarely does.
func TestRandomSymlinksAreFollowedAsContainerdDoes(t *testing.T) {
	var compared int
	for seed := range uint64(*stacks) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			d := dice{rand.New(rand.NewPCG(seed, 1))}
			links := entries{harness.Dir("a", 0o750), harness.Dir("a/a", 0o710)}
			for _, name := range []string{"l", "m", "a/l", "a/m"} {
				links = append(links, harness.Symlink(name, pick(d, "", "", "", "/", "../")+pick(d, "a", "a", "a/a", "a/l", "m", "a/m/", "m/../a", "new")))
			}
			var under entries
			for i := range 2 {
				name := pick(d, "", "/", "./") + path.Join(pick(d, "l", "m", "a/l"), pick(d, "", "", "a", "l", "new"), fmt.Sprint(i))
				under = append(under, pick(d, file(name), harness.Dir(name, 0o700), special(tar.TypeLink, "hard", "l/0")))
			}
			stack := pick(d, lazily(links, under), lazily(append(links, under...)))
			if len(requireSameAsExtracted(t, stack...).declined) == 0 {
				compared++
			}
		})
	}
	require.Greater(t, compared, *stacks/10)
}
