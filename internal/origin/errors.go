package origin

import (
	"context"
	"io"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// markError leaves alone a clean end, the caller's own cancellation, and an error that has a fault.
func markError(ctx context.Context, blob digest.Digest, err error) error {
	if err == nil || err == io.EOF || ctx.Err() != nil || layer.ErrorIn(err) != nil { //nolint:errorlint // only the bare one is a clean end
		return err
	}
	return layer.SourceError(blob, err)
}

// MarkSourceErrors makes a source's errors [layer.Error]s.
func MarkSourceErrors(blob digest.Digest, source fetch.Source) fetch.Source {
	return markedSource{blob, source}
}

type markedSource struct {
	blob   digest.Digest
	source fetch.Source
}

func (s markedSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	body, err := s.source.ReadRange(ctx, offset, length)
	if err != nil {
		return nil, markError(ctx, s.blob, err)
	}
	return markedBody{body, ctx, s.blob}, nil
}

type markedBody struct {
	io.ReadCloser
	ctx  context.Context
	blob digest.Digest
}

func (b markedBody) Read(dest []byte) (int, error) {
	n, err := b.ReadCloser.Read(dest)
	return n, markError(b.ctx, b.blob, err)
}

// MarkProviderErrors does the same for a provider from which BuildKit itself downloads.
func MarkProviderErrors(provider content.Provider) content.Provider { return markedProvider{provider} }

type markedProvider struct{ provider content.Provider }

func (p markedProvider) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	blob, err := p.provider.ReaderAt(ctx, desc)
	if err != nil {
		return nil, markError(ctx, desc.Digest, err)
	}
	return markedReaderAt{blob, ctx, desc.Digest}, nil
}

type markedReaderAt struct {
	content.ReaderAt
	ctx  context.Context
	blob digest.Digest
}

func (r markedReaderAt) ReadAt(dest []byte, offset int64) (int, error) {
	n, err := r.ReaderAt.ReadAt(dest, offset)
	return n, markError(r.ctx, r.blob, err)
}

// MarkRemoteErrors returns a copy of a chain, whose provider does the same.
func MarkRemoteErrors(remote *solver.Remote) *solver.Remote {
	return &solver.Remote{Descriptors: slices.Clone(remote.Descriptors), Provider: markedRemote{contentutil.NewMultiProvider(remote.Provider)}}
}

// markedRemote embeds a MultiProvider because that passes on the optional methods which BuildKit looks for.
type markedRemote struct{ *contentutil.MultiProvider }

func (r markedRemote) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	return markedProvider{r.MultiProvider}.ReaderAt(ctx, desc)
}

func (r markedRemote) ProviderForSession(group session.Group) content.Provider {
	return markedProvider{r.MultiProvider.ProviderForSession(group)}
}
