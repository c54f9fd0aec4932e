package ep

import "moego/pkg/jit"

// kernelStructs has every struct that the exchange's kernels share with the host.
var kernelStructs = jit.Structs{
	"State": state{}, "Mask": mask{}, "Faults": faults{}, "Watch": watch{},
	"DispatchParams": dispatchParams{}, "CombineParams": combineParams{}, "ProgressParams": progressParams{},
	"LivenessParams": livenessParams{}, "MaskParams": maskParams{},
	"LayoutParams": layoutParams{}, "RouteParams": routeParams{}, "NormalDispatchParams": normalDispatchParams{}, "NormalCombineParams": normalCombineParams{},
	"ElasticDispatchParams": elasticDispatchParams{}, "ElasticCombineParams": elasticCombineParams{}, "BarrierParams": barrierParams{},
	"HeaderParams": headerParams{}, "PackParams": packing[dispatchParams]{}, "ElasticPackParams": packing[elasticDispatchParams]{},
	"ReturnParams": returnParams{}, "NumberingParams": numberingParams{}, "CompactParams": compactParams{}, "SumParams": sumParams{},
}

// callParams is what every kernel of a call is given.
type callParams struct {
	memories   uint64 `cuda:"u8* const*"` // of the call's ranks; null for those that this one cannot map
	ownMemory  uint64 `cuda:"u8*"`
	faults     uint64 `cuda:"Faults*"`
	waitCycles uint64 `cuda:"i64*"`
	maskIfAny  uint64 `cuda:"Mask*"` // null unless the call may leave ranks out

	// The call's ranks may be only this island's, or be reached through forwarders. A rank that a wait gives up on is
	// known by its rank in the whole group.
	groupMemories        uint64 `cuda:"u8* const*"`
	writers              uint64 `cuda:"const u64*"` // the rank that writes each sender's signals here
	groupRank, groupSize int32
	timeoutNs            int64

	firstArea, areaBytes int
	senderRegionBytes    int // between senders, where each has areas of its own; otherwise 0
	layout
	rank, ranks                             int32
	capacity, hidden, experts, topk, tokens int32
	localExperts, parts                     int32
	sends, receives                         bool
	admitsNextKernel                        bool
	continues                               bool // the launch before has posted this call's signature, and counted the call
	signature                               signature
}

// The parameters of low-latency mode's kernels.
type (
	receivedParams struct {
		rows                   uint64 `cuda:"u8*"`
		scales                 uint64 `cuda:"u32*"`
		scalePitch, scaleWords int
	}

	routesParams struct {
		data uint64 `cuda:"int*"`
	}

	castingParams struct {
		globalScale uint64 `cuda:"const float*"`
		format      Format
	}

	dispatchParams struct {
		call                                   callParams     `cuda:"Call"`
		x                                      uint64         `cuda:"const u8*"`
		topkIdx                                uint64         `cuda:"const i64*"`
		received                               receivedParams `cuda:"Received"`
		counts, cumulativeCounts, sourceTokens uint64         `cuda:"int*"`
		runs                                   uint64         `cuda:"i64*"`
		routes                                 routesParams   `cuda:"Routes"`
		casting                                castingParams  `cuda:"Casting"`
	}

	combineParams struct {
		call        callParams   `cuda:"Call"`
		x           uint64       `cuda:"const u8*"`
		topkIdx     uint64       `cuda:"const i64*"`
		topkWeights uint64       `cuda:"const float*"`
		out         uint64       `cuda:"u8*"`
		routes      routesParams `cuda:"Routes"`
	}
)
