package compat

import (
	"net/http"
	"reflect"
)

// TransportOf finds the transport inside the wrappers of BuildKit's registry clients, which offer no accessor. A nil
// result affects only performance.
func TransportOf(client *http.Client) *http.Transport {
	if client == nil {
		return nil
	}
	return baseTransport(reflect.ValueOf(client.Transport))
}

func baseTransport(roundTripper reflect.Value) *http.Transport {
	if roundTripper.Kind() != reflect.Pointer || roundTripper.Elem().Kind() != reflect.Struct {
		return nil
	}
	if roundTripper.Type() == reflect.TypeFor[*http.Transport]() {
		return (*http.Transport)(roundTripper.UnsafePointer())
	}
	for _, field := range roundTripper.Elem().Fields() {
		if field.Type() == reflect.TypeFor[http.RoundTripper]() {
			return baseTransport(field.Elem())
		}
	}
	return nil
}
