package images

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	dockerconfig "github.com/docker/cli/cli/config"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
)

// maxDocumentSize bounds a manifest or a config.
const maxDocumentSize = 16 << 20

// repository is a reference, and the means to reach it.
type repository struct {
	name     reference.Named
	hosts    docker.RegistryHosts
	resolver remotes.Resolver
}

func openRepository(location string) (*repository, error) {
	name, err := parseReference(location)
	if err != nil {
		return nil, err
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = 16
	transport.ResponseHeaderTimeout = time.Minute
	client := &http.Client{Transport: transport}
	hosts := docker.ConfigureDefaultRegistries(
		docker.WithClient(client),
		docker.WithPlainHTTP(docker.MatchLocalhost),
		docker.WithAuthorizer(docker.NewDockerAuthorizer(docker.WithAuthClient(client), docker.WithAuthCreds(dockerCredentials))),
	)
	return &repository{name, hosts, docker.NewResolver(docker.ResolverOptions{Hosts: hosts})}, nil
}

func dockerCredentials(host string) (user, secret string, err error) {
	file, err := dockerconfig.Load("")
	if err != nil {
		return "", "", err
	}
	if host == "registry-1.docker.io" {
		host = "https://index.docker.io/v1/" // the key that docker login uses
	}
	auth, err := file.GetAuthConfig(host)
	if auth.IdentityToken != "" {
		return "", auth.IdentityToken, err
	}
	return auth.Username, auth.Password, err
}

func (r *repository) resolve(ctx context.Context) (ocispec.Descriptor, error) {
	_, desc, err := r.resolver.Resolve(ctx, r.name.String())
	if errdefs.IsNotFound(err) {
		return desc, fmt.Errorf("%s: the registry has no such repository or tag", r.name)
	} else if err != nil {
		return desc, fmt.Errorf("%s: %w", r.name, err)
	}
	return desc, nil
}

// readJSON fetches, verifies and decodes a manifest or a config.
func readJSON[Document any](ctx context.Context, r *repository, desc ocispec.Descriptor) (document Document, err error) {
	text, err := r.readDocument(ctx, desc)
	if err == nil {
		err = json.Unmarshal(text, &document)
	}
	if err != nil {
		err = fmt.Errorf("%s: reading %q: %w", r.name, desc.Digest, err)
	}
	return document, err
}

func (r *repository) readDocument(ctx context.Context, desc ocispec.Descriptor) ([]byte, error) {
	if err := desc.Digest.Validate(); err != nil {
		return nil, err
	}
	if desc.Size > maxDocumentSize {
		return nil, fmt.Errorf("its %d bytes exceed the limit of %d", desc.Size, maxDocumentSize)
	}
	fetcher, err := r.resolver.Fetcher(ctx, r.name.String())
	if err != nil {
		return nil, err
	}
	body, err := fetcher.Fetch(ctx, desc)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(verified(body, desc))
}

func (r *repository) source(blob ocispec.Descriptor) fetch.Source {
	return fetch.Registry(r.hosts, r.name, blob.Digest)
}

// push stores content by its digest, and under the reference's tag if tag is set.
// open is not called if the registry has the content already.
func (r *repository) push(ctx context.Context, desc ocispec.Descriptor, tag bool, open func() (io.ReadCloser, error)) error {
	target := r.name.Name() + "@" + desc.Digest.String()
	if tag {
		target = r.name.String()
	}
	err := func() error {
		pusher, err := r.resolver.Pusher(ctx, target)
		if err != nil {
			return err
		}
		writer, err := pusher.Push(ctx, desc)
		if err != nil {
			return err
		}
		defer writer.Close()
		body, err := open()
		if err != nil {
			return err
		}
		defer body.Close()
		return content.Copy(ctx, writer, body, desc.Size, desc.Digest)
	}()
	if err != nil && !errdefs.IsAlreadyExists(err) {
		return fmt.Errorf("pushing %s: %w", target, err)
	}
	return nil
}

// verified returns an error in place of the end of content that is not desc's.
func verified(body io.Reader, desc ocispec.Descriptor) io.Reader {
	verifier := desc.Digest.Verifier()
	return io.MultiReader(io.TeeReader(io.LimitReader(body, desc.Size), verifier), readerFunc(func([]byte) (int, error) {
		if !verifier.Verified() {
			return 0, errDigestMismatch
		}
		return 0, io.EOF
	}))
}

var errDigestMismatch = errors.New("the registry's bytes do not match their digest")

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(dest []byte) (int, error) { return f(dest) }
