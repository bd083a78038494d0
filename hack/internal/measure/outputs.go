package measure

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// Output chooses where one timed build sends its image. It returns the value for --output, and a function that
// checks the image. check receives the unique line that the build's last step contains.
type Output func(l *Lab, cacheRepository, dir string) (flag string, check func(line string) error)

// The outputs. All but the first go to a repository that has none of the image's blobs.
var (
	ToCacheRepository Output = func(l *Lab, cacheRepository, _ string) (string, func(string) error) {
		return push(l.Registry, l.Address, cacheRepository)
	}
	ToNewRepository Output = func(l *Lab, _, _ string) (string, func(string) error) {
		return push(l.Registry, l.Address, newRepository())
	}
	ToSecondRegistry Output = func(l *Lab, _, _ string) (string, func(string) error) {
		return push(l.second, l.secondAddress, newRepository())
	}
	ToDockerArchive Output = func(_ *Lab, _, dir string) (string, func(string) error) {
		path := filepath.Join(dir, "image.tar")
		return "type=docker,dest=" + path, func(line string) error { return checkArchive(path, line) }
	}
)

// ToRepository returns an Output that pushes to the named repository of the first registry.
func ToRepository(name string) Output {
	return func(l *Lab, _, _ string) (string, func(string) error) { return push(l.Registry, l.Address, name) }
}

func newRepository() string { return "image-" + strings.ToLower(rand.Text()) }

var errAnotherImage = errors.New("the image's config does not have this build's last step")

// push does not verify the blobs itself, because the registry accepts a manifest only after verifying every blob.
func push(registry *harness.Registry, address, repository string) (flag string, check func(string) error) {
	return "type=image,push=true,name=" + address + "/" + repository, func(line string) error {
		manifest, err := registry.Manifest(repository, "latest")
		if err != nil {
			return err
		}
		config, err := registry.Blob(repository, manifest.Config)
		if err == nil && !bytes.Contains(config, []byte(line)) {
			err = errAnotherImage
		}
		return err
	}
}

func checkArchive(path, line string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	verdict := errAnotherImage
	for archive := tar.NewReader(file); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return verdict
		} else if err != nil {
			return err
		}
		name, isBlob := strings.CutPrefix(header.Name, "blobs/sha256/")
		if !isBlob || name == "" {
			continue
		}
		var start bytes.Buffer
		_, _ = io.CopyN(&start, archive, 1<<20) // a read error causes a digest mismatch below
		if bytes.Contains(start.Bytes(), []byte(line)) {
			verdict = nil
		}
		if got, err := digest.FromReader(io.MultiReader(&start, archive)); err != nil || got.Encoded() != name {
			return errors.Join(fmt.Errorf("%s does not match its name", header.Name), err)
		}
	}
}

// RefuseMounts points Address at a proxy that turns each cross-repository blob mount into an upload, until undo is
// called.
func (l *Lab) RefuseMounts() (undo func(), err error) {
	front := httptest.NewServer(&httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		if r.SetURL(&url.URL{Scheme: "http", Host: l.Registry.Address}); r.In.URL.Query().Has("mount") {
			r.Out.URL.RawQuery = ""
		}
	}})
	direct := l.Address
	undo = func() {
		l.Address = direct
		front.Close()
	}
	if l.Address, err = l.Link.Relay(front.Listener.Addr().String()); err != nil {
		undo()
	}
	return undo, err
}
