package history

import (
	"encoding/json"
	"maps"
	"regexp"
)

// These match what buildx treats as secrets: some options of cache backends, and GitHub tokens.
var (
	secretOption = regexp.MustCompile(`(?i)(token|access_key_id|secret_access_key)=[^ ,]+`)
	githubToken  = regexp.MustCompile(`gh[su]_[[:alnum:]]{36}|github_pat_\w{82}`)
)

func scrub(text string) string {
	const mask = "xxxxx"
	return githubToken.ReplaceAllLiteralString(secretOption.ReplaceAllString(text, "$1="+mask), mask)
}

// scrubRecord removes every attribute of the record's cache imports, except those that name the cache.
func scrubRecord(record *record) {
	const key = "cache-imports"
	text, present := record.GetFrontendAttrs()[key]
	if !present {
		return
	}
	record.FrontendAttrs[key] = ""
	var imports []struct {
		Type  string
		Attrs map[string]string
	}
	if json.Unmarshal([]byte(text), &imports) != nil {
		return
	}
	for i := range imports {
		if imports[i].Attrs == nil {
			imports[i].Attrs = map[string]string{}
		}
		maps.DeleteFunc(imports[i].Attrs, func(name, _ string) bool { return name != "ref" && name != "scope" })
	}
	cut, _ := json.Marshal(imports) // strings always encode
	record.FrontendAttrs[key] = string(cut)
}
