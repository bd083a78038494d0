// Command release makes an archive for each architecture, a rootful and a rootless image for all
// of them, and their checksums. It must run in the root of the checkout.
//
// The same commit, version, Go release, C compiler and Debian packages give the same bytes.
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
	validVersion = regexp.MustCompile(`^\w[\w.-]{0,99}$`)
)

type options struct {
	version, dir  string
	architectures []string
	// If packages is empty, Debian's current packages are downloaded. If repository is empty, nothing is pushed.
	packages, repository string
}

func main() {
	log.SetFlags(0)
	var o options
	flag.StringVar(&o.version, "version", "", "the release's `name` (default: what git describes)")
	architectures := flag.String("arch", strings.Join(knownArchitectures, ","), "a `list` of architectures")
	flag.StringVar(&o.dir, "out", "dist", "write into this `directory`")
	flag.StringVar(&o.packages, "debian-packages", "", "take Debian's packages from this `file` of a release, to make that release again")
	flag.StringVar(&o.repository, "push", "", "also push the images to this `repository`, with the credentials of docker login")
	if flag.Parse(); flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	o.architectures = strings.Split(*architectures, ",")
	if err := run(o); err != nil {
		log.Fatal("release: ", err)
	}
}

func run(o options) error {
	if o.version == "" {
		described, err := harness.Output(exec.Command("git", "describe", "--tags", "--always", "--dirty", "--match", "*.*"))
		if err != nil {
			return fmt.Errorf("give --version: %w", err)
		}
		o.version = strings.TrimSpace(described)
	}
	if !validVersion.MatchString(o.version) {
		return fmt.Errorf("the version %q cannot be an image's tag: it may have letters, digits and . _ -", o.version)
	}
	for _, architecture := range o.architectures {
		if !slices.Contains(knownArchitectures, architecture) {
			return fmt.Errorf("the architecture %q is none of %s", architecture, strings.Join(knownArchitectures, ", "))
		}
	}
	if err := os.MkdirAll(o.dir, 0o755); err != nil {
		return err
	}
	files, err := makeFiles(o)
	if err != nil {
		return err
	}
	if err := writeWithChecksums(o.dir, files); err != nil || o.repository == "" {
		return err
	}
	return push(o)
}

func (o options) packagesFor(architecture string) (packages, error) {
	if o.packages != "" {
		return readPackages(o.packages, architecture)
	}
	log.Printf("%s: downloading Debian's packages", architecture)
	return downloadPackages(architecture)
}

// makeFiles returns the contents of the release's files, by file name.
func makeFiles(o options) (_ map[string][]byte, err error) {
	files := map[string][]byte{}
	var allPackages packages
	var images []*image
	for _, f := range flavors {
		images = append(images, &image{flavor: f, version: o.version})
	}
	for _, architecture := range o.architectures {
		debs, err := o.packagesFor(architecture)
		if err != nil {
			return nil, err
		}
		allPackages = append(allPackages, debs...)
		debian, err := debs.unpack()
		if err != nil {
			return nil, err
		}
		log.Printf("%s: compiling (minutes, the first time)", architecture)
		programs, err := buildPrograms(o.version, architecture)
		if err != nil {
			return nil, err
		}
		files[fmt.Sprintf("lazylayer-%s-linux-%s.tar.gz", o.version, architecture)] = harness.Gzip(harness.Tar(programs...))
		runtime, err := buildRuntime(architecture, debian)
		if err != nil {
			return nil, err
		}
		for _, image := range images {
			if err := image.add(architecture, debian, slices.Concat(programs, image.filesOf(runtime))); err != nil {
				return nil, err
			}
		}
	}
	for _, image := range images {
		if files[image.fileName(o.version)], err = image.archive(); err != nil {
			return nil, err
		}
	}
	files[fmt.Sprintf("lazylayer-%s-debian-packages.tar", o.version)] = harness.Tar(allPackages...)
	return files, nil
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
