// Package syncmap is sync.Map with types. As there, a Map must not be copied after its first use.
package syncmap

import "sync"

// Map is ready when it is zero. Its methods are those of [sync.Map].
type Map[Key comparable, Value any] struct{ untyped sync.Map }

func typed[Value any](stored any, flag bool) (Value, bool) {
	value, _ := stored.(Value) // a missing one is nil
	return value, flag
}

// Load returns the zero Value for a missing key.
func (m *Map[Key, Value]) Load(key Key) (value Value, ok bool) {
	return typed[Value](m.untyped.Load(key))
}

// LoadOrStore returns whichever value is then in the map.
func (m *Map[Key, Value]) LoadOrStore(key Key, value Value) (actual Value, loaded bool) {
	return typed[Value](m.untyped.LoadOrStore(key, value))
}

// LoadAndDelete gives a value to only one of its callers.
func (m *Map[Key, Value]) LoadAndDelete(key Key) (value Value, loaded bool) {
	return typed[Value](m.untyped.LoadAndDelete(key))
}

// Store replaces any earlier value.
func (m *Map[Key, Value]) Store(key Key, value Value) { m.untyped.Store(key, value) }

// Delete ignores a missing key.
func (m *Map[Key, Value]) Delete(key Key) { m.untyped.Delete(key) }

// CompareAndDelete panics unless values can be compared.
func (m *Map[Key, Value]) CompareAndDelete(key Key, old Value) { m.untyped.CompareAndDelete(key, old) }

// Range is an iterator.
func (m *Map[Key, Value]) Range(yield func(Key, Value) bool) {
	m.untyped.Range(func(key, value any) bool { return yield(key.(Key), value.(Value)) })
}
