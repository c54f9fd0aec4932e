package ep

import (
	"math"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// Speeds are in GB/s: of a GPU's links to its local peers, and of one SM's loads and stores.
type Speeds struct{ Link, Read, Write float64 }

// The Speeds to assume.
//
//python:export
const (
	LinkSpeed    = 400 // what an H100's NVLink is rated to carry one way, less a tenth
	SMReadSpeed  = 200
	SMWriteSpeed = 50
)

// SuggestSMs is an even number of SMs for calls with packed rows: all of them, or if compute overlaps, enough to fill the links.
func (b *Buffer) SuggestSMs(topK int, overlaps bool, speeds Speeds) (int, error) {
	const fewest, onCPU = 4, 64
	c := tensor.CheckOn(b.Device, "the buffer")
	c.Range("num_topk", topK, 1, protocol.MaxTopK)
	if !(min(speeds.Link, speeds.Read, speeds.Write) > 0) {
		c.Failf("nvlink_gbs, sm_read_gbs and sm_write_gbs are %v, but must be positive", speeds)
	}
	most := onCPU
	if b.Device != tensor.CPU {
		device, err := cuda.Get(int(b.Device))
		if err != nil {
			return 0, err
		}
		most = device.SMs / 2 * 2
	}
	if c.Err != nil || !overlaps {
		return most, c.Err
	}
	// A token is read once, and for each rank that it reaches is written to a slot, read from it and written again.
	reached := float64(b.Ranks) * (1 - math.Pow(1-1/float64(b.Ranks), float64(topK)))
	sms := speeds.Link * ((1+1/reached)/speeds.Read + 2/speeds.Write)
	return 2 * int(math.Ceil(min(max(sms, fewest), float64(most))/2)), nil
}
