// Package connect connects to any buildkitd, in the same ways as buildctl.
//
// An address may hold a password, so errors redact it. Addresses such as ssh:// and kube-pod:// start a helper program.
package connect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/defaults"
	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/client/connhelper"
	_ "github.com/moby/buildkit/client/connhelper/dockercontainer"
	_ "github.com/moby/buildkit/client/connhelper/kubepod"
	_ "github.com/moby/buildkit/client/connhelper/nerdctlcontainer"
	_ "github.com/moby/buildkit/client/connhelper/podmancontainer"
	_ "github.com/moby/buildkit/client/connhelper/ssh"
	"github.com/moby/buildkit/util/appdefaults"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/lazylayer/lazylayer/fetch"
)

// DefaultTimeout is gRPC's timeout for one connection attempt, which is what buildctl uses.
const DefaultTimeout = 20 * time.Second

// Endpoint says where a builder is. Its fields match buildctl's flags.
type Endpoint struct {
	// Address is the builder's address. If empty, it means this user's buildkitd if there is one, and otherwise
	// the system's.
	Address string
	TLS     TLS
	// Timeout limits the wait for a connection. Zero means no limit.
	Timeout time.Duration
	// Wait makes Connect retry until Timeout while the builder is unreachable.
	Wait bool
}

func defaultAddress() string {
	if _, err := os.Stat(strings.TrimPrefix(appdefaults.UserAddress(), "unix://")); err == nil {
		return appdefaults.UserAddress()
	}
	return appdefaults.Address
}

// IsOpen reports whether the builder is reached over TCP without a client certificate.
func (e Endpoint) IsOpen() bool {
	return strings.HasPrefix(e.Address, "tcp://") && e.TLS.Cert == "" && e.TLS.Dir == ""
}

// Connect returns once the builder has answered. If the connection breaks later, it reconnects by itself.
func (e Endpoint) Connect(ctx context.Context) (*grpc.ClientConn, error) {
	address, err := parseAddress(cmp.Or(e.Address, defaultAddress()))
	if err != nil {
		return nil, err
	}
	target, options, err := route(address)
	if err != nil {
		return nil, fmt.Errorf("the builder's address %s: %w", address.Redacted(), err)
	}
	credentials, err := e.TLS.credentials()
	if err != nil {
		return nil, err
	}
	retries := backoff.DefaultConfig
	retries.BaseDelay, retries.MaxDelay = 100*time.Millisecond, time.Second
	connection, err := grpc.NewClient(target, append(options,
		grpc.WithTransportCredentials(credentials),
		grpc.WithAuthority(cmp.Or(e.TLS.ServerName, address.Host, "localhost")),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: retries, MinConnectTimeout: max(e.Timeout, DefaultTimeout)}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(defaults.DefaultMaxRecvMsgSize)),
		// Use fixed windows. By default, a call's window takes several round trips to open, and then grows to 16 MiB.
		grpc.WithStaticStreamWindowSize(fetch.MaxInFlight),
		grpc.WithStaticConnWindowSize(16*fetch.MaxInFlight),
	)...)
	if err != nil {
		return nil, err
	}
	if err := e.awaitReady(ctx, connection); err != nil {
		_ = connection.Close()
		return nil, fmt.Errorf("no builder answers at %s: %w", address.Redacted(), err)
	}
	return connection, nil
}

var errAddressForm = errors.New("it must be unix://PATH, tcp://HOST:PORT, " +
	"or begin with ssh://, docker-container://, podman-container://, nerdctl-container:// or kube-pod://")

func parseAddress(text string) (*url.URL, error) {
	if strings.HasPrefix(text, "/") {
		text = "unix://" + text
	}
	if path, ok := strings.CutPrefix(text, "unix://"); ok {
		return &url.URL{Scheme: "unix", Path: path}, nil // a path is not escaped, and may be relative
	}
	address, err := url.Parse(text)
	if err != nil || !strings.Contains(text, "://") {
		return nil, fmt.Errorf("the builder's address: %w", errAddressForm) // omit the text, which may hold a password
	}
	return address, nil
}

func route(address *url.URL) (target string, options []grpc.DialOption, err error) {
	const ownDialer = "passthrough:builder"
	switch {
	case address.Scheme == "tcp" && address.Port() != "":
		return "passthrough:///" + address.Host, nil, nil // gRPC's own dialer honours HTTPS_PROXY
	case address.Scheme == "unix" && address.Path != "":
		return ownDialer, []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", address.Path)
		})}, nil
	}
	helper, err := connhelper.GetConnectionHelper(address.String())
	if helper == nil {
		return "", nil, cmp.Or(err, errAddressForm)
	}
	return ownDialer, []grpc.DialOption{grpc.WithContextDialer(throughHelper(helper.ContextDialer))}, nil
}

func (e Endpoint) awaitReady(ctx context.Context, connection *grpc.ClientConn) error {
	waiting := ctx
	if e.Timeout > 0 {
		var cancel context.CancelFunc
		waiting, cancel = context.WithTimeout(ctx, e.Timeout)
		defer cancel()
	}
	for {
		connection.Connect()
		switch state := connection.GetState(); {
		case state == connectivity.Ready:
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case state == connectivity.TransientFailure && (!e.Wait || waiting.Err() != nil):
			return e.whyNot(ctx, connection)
		case waiting.Err() != nil:
			return fmt.Errorf("it was silent for %s", e.Timeout)
		default:
			connection.WaitForStateChange(waiting, state)
		}
	}
}

var grpcWrapping = regexp.MustCompile(`^connection error: desc = "(?:transport: )?(?:Error while dialing: )?(.*)"$`)

// whyNot returns why the connection failed. It makes a call to find out, because gRPC reports the cause in no
// other way.
func (e Endpoint) whyNot(ctx context.Context, connection *grpc.ClientConn) error {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_, err := controlapi.NewControlClient(connection).Info(ctx, &controlapi.InfoRequest{})
	if err == nil {
		return nil
	}
	cause := grpcWrapping.ReplaceAllString(status.Convert(err).Message(), "$1")
	hungUp := strings.Contains(cause, "server preface") || strings.Contains(cause, "write: ")
	if hungUp && strings.HasPrefix(e.Address, "tcp://") {
		cause += "; if it uses TLS, check --tlscacert, --tlscert and --tlskey"
	}
	return errors.New(cause)
}
