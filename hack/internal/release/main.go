// Command release makes an archive for each architecture, one image for all of them,
// and their checksums. It must run in the root of the checkout, and publishes nothing.
//
// The image takes Debian's packages of the day, so only the archives are reproducible.
package main

import (
	"bytes"
	"crypto/sha256"
	"flag"
	"fmt"
	"log"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var (
	knownArchitectures = []string{"amd64", "arm64"}
	// A version is also the image's tag, and a part of file names.
	validVersion = regexp.MustCompile(`^\w[\w.-]{0,127}$`)
)

func main() {
	log.SetFlags(0)
	version := flag.String("version", "", "the release's `name` (default: what git describes)")
	architectures := flag.String("arch", strings.Join(knownArchitectures, ","), "a `list` of architectures")
	dir := flag.String("out", "dist", "write into this `directory`")
	if flag.Parse(); flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(*version, strings.Split(*architectures, ","), *dir); err != nil {
		log.Fatal("release: ", err)
	}
}

func run(version string, architectures []string, dir string) error {
	if version == "" {
		described, err := harness.Output(exec.Command("git", "describe", "--tags", "--always", "--dirty"))
		if err != nil {
			return fmt.Errorf("give --version: %w", err)
		}
		version = strings.TrimSpace(described)
	}
	if !validVersion.MatchString(version) {
		return fmt.Errorf("the version %q cannot be an image's tag: it may have letters, digits and . _ -", version)
	}
	for _, architecture := range architectures {
		if !slices.Contains(knownArchitectures, architecture) {
			return fmt.Errorf("the architecture %q is none of %s", architecture, strings.Join(knownArchitectures, ", "))
		}
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	files, err := makeFiles(version, architectures)
	if err != nil {
		return err
	}
	return writeWithChecksums(dir, files)
}

// makeFiles returns the release, by file name.
func makeFiles(version string, architectures []string) (map[string][]byte, error) {
	files, image := map[string][]byte{}, &image{version: version}
	for _, architecture := range architectures {
		log.Printf("%s: compiling (minutes, the first time)", architecture)
		programs, err := buildPrograms(version, architecture)
		if err != nil {
			return nil, err
		}
		files[fmt.Sprintf("lazylayer-%s-linux-%s.tar.gz", version, architecture)] = harness.Gzip(harness.Tar(programs...))
		log.Printf("%s: unpacking Debian's packages", architecture)
		if err := image.add(architecture, programs); err != nil {
			return nil, err
		}
	}
	archive, err := image.archive()
	files[fmt.Sprintf("lazylayer-%s-image.tar", version)] = archive
	return files, err
}

func writeWithChecksums(dir string, files map[string][]byte) error {
	var checksums bytes.Buffer
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if err := os.WriteFile(filepath.Join(dir, name), files[name], 0o644); err != nil {
			return err
		}
		fmt.Fprintf(&checksums, "%x  %s\n", sha256.Sum256(files[name]), name)
	}
	fmt.Print(&checksums)
	return os.WriteFile(filepath.Join(dir, "SHA256SUMS"), checksums.Bytes(), 0o644)
}
