// Package pemfiles loads the files that --tlscacert, --tlscert and --tlskey name, for servers and clients. A
// user may pass a key's contents in place of its path, so errors must not repeat such a value.
package pemfiles

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strings"
)

// Authorities returns the certificate authorities in a PEM file.
func Authorities(path string) (*x509.CertPool, error) {
	text, err := read("tlscacert", path)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("--tlscacert %s holds no PEM certificate", path)
	}
	return pool, nil
}

// Identity loads a certificate and its key, in the form that tls.Config.Certificates takes.
func Identity(certificatePath, keyPath string) ([]tls.Certificate, error) {
	if certificatePath == "" || keyPath == "" {
		return nil, errors.New("--tlscert and --tlskey go together")
	}
	certificate, certificateErr := read("tlscert", certificatePath)
	key, keyErr := read("tlskey", keyPath)
	if err := errors.Join(certificateErr, keyErr); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(certificate, key)
	if err != nil {
		return nil, fmt.Errorf("--tlscert %s with --tlskey %s: %w", certificatePath, keyPath, err)
	}
	return []tls.Certificate{pair}, nil
}

func read(flag, path string) ([]byte, error) {
	text, err := os.ReadFile(path)
	if failure, ok := errors.AsType[*os.PathError](err); ok && strings.Contains(path, "-----BEGIN") {
		return nil, fmt.Errorf("--%s takes a file's path, not its contents: %w", flag, failure.Err) // path may hold a key
	} else if err != nil {
		return nil, fmt.Errorf("--%s: %w", flag, err)
	}
	return bytes.TrimPrefix(text, []byte("\ufeff")), nil
}
