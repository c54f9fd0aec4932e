package ep

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/cpu"
	"moego/pkg/ep/internal/gpu"
	"moego/pkg/ep/internal/internode"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/peer"
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

func bytesName(c *Config) string {
	if c.IsElastic() {
		return "num_bytes"
	}
	return "num_rdma_bytes"
}

// Locate describes this process as a rank on a device, for NewBuffer.
func Locate(device tensor.Device) (topology.Site, error) {
	if device == tensor.CPU {
		return topology.Survey("")
	}
	found, err := cuda.Get(int(device))
	if err != nil {
		return topology.Site{}, err
	}
	return topology.Survey(found.UUID)
}

// NewBuffer allocates a rank's memory, given what Locate returned on each rank. The ranks then exchange their offers, and
// each calls Attach and then CheckLinks.
func NewBuffer(config Config, sites []topology.Site) (*Buffer, error) {
	c := tensor.CheckOn(config.Device, "the buffer")
	c.Range("the number of ranks", config.Ranks, 1, MaxRanks)
	c.Range("the rank", config.Rank, 0, config.Ranks-1)
	c.Range("num_topk", config.TopK, 0, protocol.MaxTopK)
	c.Range(bytesName(&config), config.Bytes, 0, math.MaxInt64/4/MaxRanks)
	c.Range("num_nvl_bytes", config.RingBytes, 0, math.MaxInt64/4)
	if config.Timeout <= 0 {
		c.Failf("the timeout is %v, but must be positive", config.Timeout)
	}
	if len(sites) != config.Ranks {
		c.Failf("%d ranks were located, but the group has %d", len(sites), config.Ranks)
	}
	gpus := map[string]bool{}
	for rank, site := range sites {
		gpus[site.GPU] = true
		if (site.GPU == "") != (sites[0].GPU == "") {
			c.Failf("of ranks 0 and %d one has its buffer on a GPU and one on the CPU, but all must use the same kind of device", rank)
		}
	}
	if c.Err != nil {
		return nil, c.Err
	}
	islands := protocol.MapIslands(config.Rank, topology.Islands(sites))
	b := &Buffer{Config: config, sites: sites, islands: islands, sharesGPUs: len(gpus) < len(sites)}
	b.layOut()
	newDevice, err := gpu.New, error(nil)
	if config.Device == tensor.CPU {
		newDevice = cpu.New
	}
	if b.livenessFile, err = peer.NewLivenessFile(); err != nil {
		return nil, err
	}
	if b.device, err = newDevice(config, b.islands, b.areas, b.ringsAt+config.RingBytes); err != nil {
		return nil, errors.Join(err, b.livenessFile.Close())
	}
	if slices.ContainsFunc(b.islands.LocalPeers, func(rank int) bool { return sites[rank].Process != sites[b.Rank].Process }) {
		b.device.Export()
	}
	b.backend = b.device
	if b.islands.Count() > 1 {
		b.internode = internode.New(b.device, &b.Config, b.islands)
		b.backend = b.internode
	}
	return b, nil
}

// PreparePacked lets a buffer that is not elastic take packed rows. It must come while no peer waits for this rank.
func (b *Buffer) PreparePacked() error {
	return b.locked(func() error { return b.device.PreparePacked() })
}

// Domain says where a rank is among the islands.
type Domain struct{ Islands, LocalPeers, Island, Index int }

// DomainOf is given what Locate returned on each rank.
func DomainOf(rank int, sites []topology.Site) Domain {
	m := protocol.MapIslands(rank, topology.Islands(sites))
	return Domain{m.Count(), len(m.LocalPeers), m.Of[rank], m.Index()}
}

// Islands is the number of sets of ranks that share memory. With more than one, the client moves bytes between them.
func (b *Buffer) Islands() int { return b.islands.Count() }

// Offer is what the other ranks need from one.
type Offer struct {
	Memory                 peer.Offer
	Bytes, RingBytes, TopK int
	Nonce                  uint16
	Shrinks                bool
	LivenessFile           peer.FileRef
}

func (o *Offer) settings() []any { return []any{o.Bytes, o.RingBytes, o.TopK, o.Shrinks} }

// Offer returns this rank's.
func (b *Buffer) Offer() Offer {
	return Offer{b.device.Offer(), b.Bytes, b.RingBytes, b.TopK, uint16(rand.Uint32()), b.Shrinks, b.livenessFile.FileRef}
}

// Attach maps the local peers' memory and writes a word to each, given all the ranks' offers in order.
func (b *Buffer) Attach(offers []Offer) error {
	if len(offers) != b.Ranks {
		return fmt.Errorf("%d ranks made offers, but the group has %d", len(offers), b.Ranks)
	}
	var nearby []peer.Offer
	memories, livenessFiles := make([]peer.Offer, b.Ranks), map[int]peer.FileRef{}
	for rank, offer := range offers {
		for i, name := range []string{bytesName(&b.Config), "num_nvl_bytes", "num_topk", "enable_shrink"} {
			if theirs, first := offer.settings()[i], offers[0].settings()[i]; theirs != first {
				return fmt.Errorf("%s is %v on rank %d and %v on rank 0, but all ranks must agree", name, theirs, rank, first)
			}
		}
		if rank != b.Rank && b.sites[rank].Host == b.sites[b.Rank].Host {
			livenessFiles[rank] = offer.LivenessFile
		}
		if b.islands.IsLocalPeer(rank) {
			memories[rank], nearby = offer.Memory, append(nearby, offer.Memory)
		}
	}
	b.Transport = peer.TransportOf(nearby)
	b.nonce = offers[0].Nonce
	absences := &b.device.Faults().Absences
	b.watch = peer.NewWatch(livenessFiles, func(rank int, why peer.Absence) { absences[rank].Store(uint64(why)) })
	return b.device.Attach(memories)
}

// CheckLinks follows Attach, once all the ranks have attached, and returns the failed links that this rank knows of. No
// rank may make a call until all have found none. Otherwise they all close their buffers, add the links to their sites,
// and build again: the ranks of a failed link are then on different islands, which changes the size of the memory.
func (b *Buffer) CheckLinks() ([]topology.FailedLink, error) { return b.device.CheckLinks() }
