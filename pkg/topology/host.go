// Package topology finds out where ranks run, and how their GPUs are joined.
package topology

import (
	"cmp"
	"crypto/rand"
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

// Here describes this process. The host is known by its kernel's boot, which its containers share.
func Here(gpu string) (Place, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return Place{Host: cmp.Or(env.Get("MOEGO_HOST_ID"), strings.TrimSpace(string(boot))), Process: thisProcess, GPU: gpu}, err
}
