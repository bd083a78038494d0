package buildkitd

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/containerd/containerd/v2/pkg/sys"
	"github.com/coreos/go-systemd/v22/activation"
	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/util/pemfiles"
)

func listenAll(cfg config.GRPCConfig, started *Closers) ([]net.Listener, error) {
	tlsConfig, err := serverTLS(cfg.TLS)
	if err != nil {
		return nil, err
	}
	var listeners []net.Listener
	for _, address := range cfg.Address {
		listener, err := listen(address, *cfg.UID, *cfg.GID, started)
		if err != nil {
			return nil, err
		}
		// As in stock, a unix:// socket is protected only by its file mode, never by TLS.
		switch {
		case tlsConfig != nil && !strings.HasPrefix(address, "unix://") && !strings.HasPrefix(address, "npipe://"):
			listener = tls.NewListener(listener, tlsConfig)
		case tlsConfig != nil:
			logrus.Warnf("%s does not use TLS", address)
		case listener.Addr().Network() == "tcp":
			logrus.Warnf("%s has no TLS: anyone who can reach it can run builds", address)
		}
		listeners = append(listeners, listener)
	}
	return listeners, nil
}

func listen(address string, uid, gid int, started *Closers) (listener net.Listener, err error) {
	switch scheme, rest, _ := strings.Cut(address, "://"); {
	case scheme == "unix" && rest != "":
		listener, err = sys.GetLocalListener(rest, uid, gid)
	case scheme == "npipe" && rest != "": // stock also creates a unix socket, but one that every user can open
		logrus.Warnf("%s is served as a unix socket: named pipes exist only on Windows", address)
		listener, err = sys.GetLocalListener(rest, uid, gid)
	case scheme == "tcp":
		listener, err = net.Listen("tcp", rest)
	case address == "fd://":
		listener, err = activatedListener()
	default:
		err = errors.New("an address is unix://PATH, tcp://HOST:PORT or fd://")
	}
	if err != nil {
		return nil, fmt.Errorf("listening on %q: %w", address, err)
	}
	started.Add(func() error {
		_ = listener.Close() // the server has usually closed the listener already
		return nil
	})
	return listener, nil
}

func activatedListener() (net.Listener, error) {
	listeners, err := activation.Listeners()
	if err != nil {
		return nil, err
	}
	if len(listeners) == 0 || listeners[0] == nil {
		return nil, errors.New("systemd passed no socket")
	}
	return listeners[0], nil
}

// serverTLS returns nil if TLS is not configured.
func serverTLS(files config.TLSConfig) (*tls.Config, error) {
	if files.Cert == "" {
		return nil, nil
	}
	identity, err := pemfiles.Identity(files.Cert, files.Key)
	result := &tls.Config{Certificates: identity, NextProtos: []string{"h2"}}
	if err == nil && files.CA != "" {
		result.ClientAuth = tls.RequireAndVerifyClientCert
		result.ClientCAs, err = pemfiles.Authorities(files.CA)
	}
	return result, err
}
