package harness

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// These are the only credentials that the S3 server accepts, and its only bucket.
const (
	S3KeyID  = "ci"
	S3Secret = "s3cr3t-of-the-bucket"
	S3Bucket = "cache"
)

const s3Identities = `{"identities": [
	{"name": "ci", "credentials": [{"accessKey": %q, "secretKey": %q}], "actions": ["Admin", "Read", "Write", "List"]}]}`

// S3 is a seaweedfs S3 server on loopback.
type S3 struct {
	*Process
	Address string
	// Files is the URL under which the bucket's objects can be read and written without credentials.
	Files string
}

// StartS3 starts the seaweedfs binary weed, which keeps its data in dir.
func StartS3(weed, dir string) (*S3, error) {
	identities := filepath.Join(dir, "identities.json")
	if err := os.WriteFile(identities, fmt.Appendf(nil, s3Identities, S3KeyID, S3Secret), 0o600); err != nil {
		return nil, err
	}
	command := exec.Command(weed, "server", "-dir="+dir, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false",
		"-master.volumeSizeLimitMB=16384", "-master.raftHashicorp", "-master.electionTimeout=1s", "-volume.max=32", "-volume.preStopSeconds=0", "-volume.minFreeSpace=0",
		"-filer.localSocket="+dir+"/filer.sock", "-s3", "-s3.config="+identities, "-s3.localSocket="+dir+"/s3.sock", "-s3.port.iceberg=0")
	addresses := map[string]string{}
	for _, server := range []string{"master", "volume", "filer", "s3"} {
		for _, flag := range []string{server + ".port", server + ".port.grpc"} {
			address, err := FreeAddress()
			if err != nil {
				return nil, err
			}
			_, port, _ := net.SplitHostPort(address)
			addresses[flag], command.Args = address, append(command.Args, "-"+flag+"="+port)
		}
	}
	// One large volume takes all writes, so that none waits for another volume to be made.
	command.Dir, command.Env = dir, []string{"HOME=" + dir, "TMPDIR=" + dir, "WEED_MASTER_VOLUME_GROWTH_COPY_1=1"}
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	s := &S3{Address: addresses["s3.port"], Files: "http://" + addresses["filer.port"] + "/buckets/" + S3Bucket + "/"}
	var err error
	s.Process, err = StartProcess(command, func(*Process) bool {
		// The POST creates the bucket.
		return answers(http.MethodGet, "http://"+s.Address+"/status", "") && answers(http.MethodPost, s.Files, "") && s.takesWrites()
	})
	if err != nil {
		return nil, fmt.Errorf("starting seaweedfs: %w", err)
	}
	return s, nil
}

// takesWrites writes twice, because seaweedfs 4.18 lets the first write through, and then stalls all others until it is 15
// seconds old. A stalled upload is retried, and the abandoned attempt could create its object after a test has deleted it.
func (s *S3) takesWrites() bool {
	text := strings.Repeat("x", 1<<16)
	return answers(http.MethodPut, s.Files+"first", text) && answers(http.MethodPut, s.Files+"second", text)
}

func answers(method, url, body string) bool {
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return false
	}
	response, err := http.DefaultClient.Do(request)
	return err == nil && response.Body.Close() == nil && response.StatusCode < http.StatusMultipleChoices
}
