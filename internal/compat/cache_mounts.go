package compat

import (
	"context"
	"reflect"
	"strings"
	"time"
	"unsafe"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
)

// CacheMountKey is the key that BuildKit sets on a cache mount's record right after creating it. The value is the
// mount's ID. If the mount starts from another record, a colon and that record's ID follow.
const CacheMountKey = "cache-dir"

const (
	lastUsedKey   = "cache.lastUsedAt"
	recordTypeKey = "cache.recordType"
)

// CacheMounts returns the records that steps can still get, without opening them.
func CacheMounts(ctx context.Context, records cache.MetadataStore) ([]cache.RefMetadata, error) {
	return records.Search(ctx, CacheMountKey+":", true)
}

// CacheMountID returns a cache mount's ID, which is empty once --no-cache has retired the record. parent is the record
// that the mount starts from, if any.
func CacheMountID(record cache.RefMetadata) (id, parent string) {
	id, parent = record.GetString(CacheMountKey), record.GetString(parentKey)
	if parent != "" {
		id = strings.TrimSuffix(id, ":"+parent)
	}
	return id, parent
}

// IsCacheMount reports whether an active snapshot belongs to a cache mount. An active snapshot's name is its record's
// ID.
func IsCacheMount(store *metadata.Store, snapshot string) bool {
	item, ok := store.Get(snapshot)
	return ok && stored[client.UsageRecordType](item, recordTypeKey) == client.UsageRecordTypeCacheMount
}

// LastUsed returns when a record was last released.
func LastUsed(record cache.RefMetadata) time.Time {
	var nanoseconds int64
	if value := record.Get(lastUsedKey); value == nil || value.Unmarshal(&nanoseconds) != nil {
		return record.GetCreatedAt().UTC()
	}
	return time.Unix(0, nanoseconds).UTC()
}

// SessionsOf returns the sessions of the builds that share a step, including builds that join later. It reads a private
// field of the step's bridge, which offers no accessor.
func SessionsOf(bridge frontend.FrontendLLBBridge) (sessions session.Group) {
	field := reflect.Indirect(reflect.ValueOf(bridge)).FieldByName("builder")
	if !field.IsValid() || field.Type() != reflect.TypeFor[solver.Builder]() {
		return nil
	}
	builder := *(*solver.Builder)(unsafe.Pointer(field.UnsafeAddr()))
	_ = builder.InContext(context.Background(), func(_ context.Context, job solver.JobContext) error {
		sessions = job.Session()
		return nil
	})
	return sessions
}
