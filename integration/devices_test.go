package integration

import (
	"debug/elf"
	"encoding/binary"
	"runtime"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestAStepsFilesAreOnOneDevice(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	devices := func(dir string) string {
		return "$(find " + dir + " -xdev ! -name resolv.conf ! -name hosts ! -name proc ! -name sys ! -name dev ! -name mounted ! -name cache | xargs stat -c %d | sort -u | wc -l)"
	}
	step := "FROM cached\nRUN --mount=from=cached,target=/mounted --mount=type=cache,from=cached,target=/cache touch /new /cache/new && echo " +
		devices("/") + " " + devices("/mounted/") + " " + devices("/cache/") + " $(($(du -xsm /app | cut -f1) > 20))"
	daemon := s.ours()
	requireLazyHit(t, s.build(daemon, step, s.cacheFlags(chunked)...), "1 1 1 1")
	require.NotContains(t, daemon.Log(), "overlay differ", "the export must not walk the whole tree")
}

// oldStat is a 32-bit x86 program without large file support. It exits with the errno of stat(argv[1]).
func oldStat(t *testing.T) []byte {
	code := []byte{
		0x58, 0x5b, 0x5b, // pop argc, argv[0] and argv[1]
		0x8d, 0x4c, 0x24, 0x80, // lea ecx, [esp-128]
		0xb8, 106, 0, 0, 0, 0xcd, 0x80, // stat
		0xf7, 0xd8, 0x89, 0xc3, // ebx = -eax
		0xb8, 1, 0, 0, 0, 0xcd, 0x80, // exit
	}
	const address, headerSize, segmentSize = 0x8048000, 52, 32
	size := uint32(headerSize + segmentSize + len(code))
	headers := struct {
		elf.Header32
		elf.Prog32
	}{
		elf.Header32{
			Ident: [16]byte{0x7f, 'E', 'L', 'F', 1, 1, 1}, Type: uint16(elf.ET_EXEC), Machine: uint16(elf.EM_386), Version: 1,
			Entry: address + headerSize + segmentSize, Phoff: headerSize, Ehsize: headerSize, Phentsize: segmentSize, Phnum: 1,
		},
		elf.Prog32{Type: uint32(elf.PT_LOAD), Vaddr: address, Filesz: size, Memsz: size, Flags: uint32(elf.PF_R | elf.PF_X), Align: 4096},
	}
	return append(must(binary.Append(nil, binary.LittleEndian, headers))(t), code...)
}

func TestOld32BitProgramsCanStatLowerFiles(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("the program is for x86")
	}
	s := newScene(t)
	busybox, program := must(harness.BusyboxLayer())(t), harness.Tar(harness.File("bin/old-stat", 0o755, oldStat(t)))
	loader := harness.Tar(harness.Dir("lib", 0o755), harness.Symlink("lib/ld-linux.so.2", "../lib32/ld-linux.so.2"))
	for name, c := range map[string]struct {
		architecture, command string
		layers                [][]byte
	}{
		"platform": {"386", "old-stat", [][]byte{busybox, program}},
		"loader":   {"amd64", "old-stat", [][]byte{busybox, program, loader}},
		"path":     {"amd64", "/bin/old-stat", [][]byte{busybox, program}},
	} {
		s.run(name, func(s *scene) {
			put := func(mediaType string, blob []byte) (ocispec.Descriptor, error) {
				return s.registry.PutBlob(name, mediaType, blob)
			}
			require.NoError(s, s.registry.PutManifest(name, "latest", must(harness.PutImage(put, c.architecture, ocispec.ImageConfig{}, c.layers...))(s.T)))
			build := must(s.ours().Build("FROM --platform=linux/" + c.architecture + " " + s.ref(name) + "\nRUN " + c.command + " /etc/passwd; echo errno $?"))(s.T)
			requireLazyHit(s.T, build, "errno 0")
		})
	}
}
