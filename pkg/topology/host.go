// Package topology finds out where ranks run, and how their GPUs are joined.
package topology

import (
	"crypto/rand"
	"fmt"
	"os"
	"strings"

	"moego/pkg/env"
)

// Place is where one rank runs.
type Place struct {
	Host    string
	Process string
	GPU     string // a UUID, since ordinals differ between processes; "" on the CPU
}

// thisProcess is unique even among containers, whose process ids repeat.
var thisProcess = rand.Text()

var bootIDFile = "/proc/sys/kernel/random/boot_id"

// Here describes this process. The host is known by its kernel's boot, which its containers share.
func Here(gpu string) (Place, error) {
	host := env.Get("MOEGO_HOST_ID")
	if host == "" {
		boot, err := os.ReadFile(bootIDFile)
		if err != nil {
			return Place{}, fmt.Errorf("identifying this host: %w; set MOEGO_HOST_ID to a name that only its ranks have", err)
		}
		host = strings.TrimSpace(string(boot))
	}
	return Place{Host: host, Process: thisProcess, GPU: gpu}, nil
}
