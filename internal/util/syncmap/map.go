// Package syncmap is a typed sync.Map. Like a sync.Map, a Map must not be copied after its first use.
package syncmap

import "sync"

// Map has the same methods as [sync.Map]. The zero Map is ready to use.
type Map[Key comparable, Value any] struct{ untyped sync.Map }

func typed[Value any](stored any, flag bool) (Value, bool) {
	value, _ := stored.(Value) // stored is nil for a missing key
	return value, flag
}

// Load returns the zero Value for a missing key.
func (m *Map[Key, Value]) Load(key Key) (value Value, ok bool) {
	return typed[Value](m.untyped.Load(key))
}

// LoadOrStore stores value if the key is missing, and returns the key's value.
func (m *Map[Key, Value]) LoadOrStore(key Key, value Value) (actual Value, loaded bool) {
	return typed[Value](m.untyped.LoadOrStore(key, value))
}

// LoadAndDelete deletes a key and returns its value. Of several concurrent callers, only one gets the value.
func (m *Map[Key, Value]) LoadAndDelete(key Key) (value Value, loaded bool) {
	return typed[Value](m.untyped.LoadAndDelete(key))
}

// Store replaces any earlier value.
func (m *Map[Key, Value]) Store(key Key, value Value) { m.untyped.Store(key, value) }

// Delete ignores a missing key.
func (m *Map[Key, Value]) Delete(key Key) { m.untyped.Delete(key) }

// CompareAndDelete deletes a key if its value is old. It panics if the values are not comparable.
func (m *Map[Key, Value]) CompareAndDelete(key Key, old Value) { m.untyped.CompareAndDelete(key, old) }

// Range calls yield for each key and value, and can be used in a range loop.
func (m *Map[Key, Value]) Range(yield func(Key, Value) bool) {
	m.untyped.Range(func(key, value any) bool { return yield(key.(Key), value.(Value)) })
}
