package compat

import (
	"reflect"
	"sync"
	"unsafe"

	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/solver"
)

// StepResults returns a key for each of a step's results that has been made or loaded so far. The keys can be exported
// even after the build has failed.
type StepResults func() []solver.ExportableCacheKey

// ResultsOf reads the private state behind a step's bridge, because BuildKit hands out the keys only of a whole build.
// See TestAssumeAFinishedStepsKeyOutlivesItsBuild.
func ResultsOf(bridge frontend.FrontendLLBBridge) StepResults {
	state := reflect.Indirect(reflect.ValueOf(bridge)).FieldByName("builder").Elem().Elem().FieldByName("state").Elem()
	return func() (keys []solver.ExportableCacheKey) {
		lock := (*sync.RWMutex)(unsafe.Pointer(state.FieldByName("mu").UnsafeAddr()))
		lock.RLock()
		defer lock.RUnlock()
		for _, edge := range state.FieldByName("edges").Seq2() {
			for !edge.Elem().FieldByName("owner").IsNil() { // it has been merged with an equal step
				edge = edge.Elem().FieldByName("owner")
			}
			if result := (*solver.SharedCachedResult)(edge.Elem().FieldByName("result").UnsafePointer()); result != nil {
				keys = append(keys, result.CacheKeys()[0]) // all keys of a result export the same records
			}
		}
		return keys
	}
}
