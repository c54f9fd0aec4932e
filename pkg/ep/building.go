package ep

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"moego/pkg/cuda"
	"moego/pkg/peer"
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

// Config describes one rank's buffer.
type Config struct {
	Rank, Ranks int
	Device      tensor.Device
	Bytes       int           // for low-latency calls
	RingBytes   int           // for normal mode
	Timeout     time.Duration // of any one wait for a peer
	Shrinks     bool          // low-latency calls mask ranks that do not answer, and carry on
	TopK        int           // 0, or for an ElasticBuffer the widest that Bytes is meant for
}

func (c *Config) bytesName() string {
	if c.TopK != 0 {
		return "num_bytes"
	}
	return "num_rdma_bytes"
}

// Locate describes this process as a rank on a device, for NewBuffer.
func Locate(device tensor.Device) (topology.Site, error) {
	if device == tensor.CPU {
		return topology.Survey("")
	}
	gpu, err := cuda.Get(int(device))
	if err != nil {
		return topology.Site{}, err
	}
	return topology.Survey(gpu.UUID)
}

// NewBuffer allocates a rank's memory, given what Locate returned on each rank. The ranks then exchange their offers, and
// each calls Attach.
func NewBuffer(config Config, sites []topology.Site) (*Buffer, error) {
	c := tensor.CheckOn(config.Device, "the buffer")
	c.Range("the number of ranks", config.Ranks, 1, MaxRanks)
	c.Range("the rank", config.Rank, 0, config.Ranks-1)
	c.Range("num_topk", config.TopK, 0, MaxTopK)
	c.Range(config.bytesName(), config.Bytes, 0, math.MaxInt64/4/MaxRanks)
	c.Range("num_nvl_bytes", config.RingBytes, 0, math.MaxInt64/4)
	if config.Timeout <= 0 {
		c.Failf("the timeout is %v, but must be positive", config.Timeout)
	}
	if len(sites) != config.Ranks {
		c.Failf("%d ranks were located, but the group has %d", len(sites), config.Ranks)
	}
	for rank, site := range sites {
		if (site.GPU == "") != (sites[0].GPU == "") {
			c.Failf("of ranks 0 and %d one has its buffer on a GPU and one on the CPU, but all must use the same kind of device", rank)
		}
	}
	if c.Err != nil {
		return nil, c.Err
	}
	b := &Buffer{Config: config, sites: sites, islands: islandsOf(&config, sites)}
	b.layOut()
	newBackend, err := newGPUBackend, error(nil)
	if config.Device == tensor.CPU {
		newBackend = newCPUBackend
	}
	if b.livenessFile, err = peer.NewLivenessFile(); err != nil {
		return nil, err
	}
	if b.backend, err = newBackend(config, b.islands, b.areas, b.ringsAt+config.RingBytes); err != nil {
		return nil, errors.Join(err, b.livenessFile.Close())
	}
	if b.islands.count() > 1 {
		packer, err := b.backend.withPacking()
		if err != nil {
			return nil, errors.Join(err, b.Close())
		}
		b.internode = &internodeBackend{packer: packer, config: &b.Config, islands: b.islands, onGPU: config.Device != tensor.CPU, pairwise: config.Shrinks, agreedBefore: map[signature]bool{}}
		b.backend = b.internode
	}
	return b, nil
}

func islandsOf(config *Config, sites []topology.Site) *islands {
	of := topology.Islands(sites)
	if config.Shrinks && slices.Max(of) > 0 { // if a forwarder died, the ranks behind it would be cut off too
		for rank := range of {
			of[rank] = rank
		}
	}
	return mapIslands(config.Rank, of)
}

func (b *Buffer) layOut() {
	b.growth = b.islands.growth(b.TopK)
	// Even the smallest buffer has room to refuse a call.
	bytes := max(b.Bytes*b.growth, needs{signalBytes: signatureBytes(b.Ranks)}.memoryBytes())
	b.areas = areasOf(bytes)
	if b.Shrinks && b.islands.count() == 1 {
		b.areas.senderRegionBytes, b.growth, bytes = 2*b.areas.areaBytes, b.Ranks, b.Ranks*bytes
	}
	b.ringsAt = tensor.Align(bytes, alignment)
}

// Offer is what the other ranks need from one.
type Offer struct {
	Memory                 peer.Offer
	Bytes, RingBytes, TopK int
	Nonce                  uint16
	Shrinks                bool
	LivenessFile           peer.FileRef
}

// Offer returns this rank's.
func (b *Buffer) Offer() Offer {
	return Offer{b.backend.offer(), b.Bytes, b.RingBytes, b.TopK, uint16(rand.Uint32()), b.Shrinks, b.livenessFile.FileRef}
}

// Attach connects to the ranks, given their offers in order. No rank may make a call until all have attached.
func (b *Buffer) Attach(offers []Offer) error {
	if len(offers) != b.Ranks {
		return fmt.Errorf("%d ranks made offers, but the group has %d", len(offers), b.Ranks)
	}
	const differs = "%s is %v on rank %d and %v on rank 0, but all ranks must agree"
	var nearby []peer.Offer
	memories, livenessFiles := make([]peer.Offer, b.Ranks), map[int]peer.FileRef{}
	for rank, offer := range offers {
		if offer.Bytes != offers[0].Bytes {
			return fmt.Errorf(differs, b.bytesName(), offer.Bytes, rank, offers[0].Bytes)
		}
		if offer.RingBytes != offers[0].RingBytes {
			return fmt.Errorf(differs, "num_nvl_bytes", offer.RingBytes, rank, offers[0].RingBytes)
		}
		if offer.TopK != offers[0].TopK {
			return fmt.Errorf(differs, "num_topk", offer.TopK, rank, offers[0].TopK)
		}
		if offer.Shrinks != offers[0].Shrinks {
			return fmt.Errorf(differs, "enable_shrink", offer.Shrinks, rank, offers[0].Shrinks)
		}
		if rank != b.Rank && b.sites[rank].Host == b.sites[b.Rank].Host {
			livenessFiles[rank] = offer.LivenessFile
		}
		if b.islands.isLocalPeer(rank) {
			memories[rank], nearby = offer.Memory, append(nearby, offer.Memory)
		}
	}
	b.Transport = peer.TransportOf(nearby)
	b.nonce = offers[0].Nonce
	absences := &b.backend.faults().absences
	b.watch = peer.NewWatch(livenessFiles, func(rank int, why peer.Absence) { absences[rank].Store(uint64(why)) })
	return b.backend.attach(memories)
}
