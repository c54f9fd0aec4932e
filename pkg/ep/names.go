package ep

import "moego/pkg/ep/internal/protocol"

// The types that the backends share with this package's users. The package protocol documents them.
type (
	Config            = protocol.Config
	Call              = protocol.Call
	Layout            = protocol.Layout
	Operation         = protocol.Operation
	Format            = protocol.Format
	Reduction         = protocol.Reduction
	Rows              = protocol.Rows
	Handle            = protocol.Handle
	TileProgress      = protocol.TileProgress
	Destinations      = protocol.Destinations
	Request           = protocol.Request
	Need              = protocol.Need
	Caller            = protocol.Caller
	Flow              = protocol.Flow
	MissingRanksError = protocol.MissingRanksError
)

// A call's choices.
const (
	Dispatch, Combine, Barrier              = protocol.Dispatch, protocol.Combine, protocol.Barrier
	Slots, Rings                            = protocol.Slots, protocol.Rings
	ByToken, PackedByExpert, PaddedByExpert = protocol.ByToken, protocol.PackedByExpert, protocol.PaddedByExpert

	Plain, FP8, FP8PowersOfTwo, FP8PackedExponents = protocol.Plain, protocol.FP8, protocol.FP8PowersOfTwo, protocol.FP8PackedExponents
	NVFP4, NVFP4Exponents                          = protocol.NVFP4, protocol.NVFP4Exponents
)

// What a call can stop for.
const (
	NeedsNothing, NeedsTime, NeedsOutputs = protocol.NeedsNothing, protocol.NeedsTime, protocol.NeedsOutputs
	NeedsStaging, NeedsTransfer           = protocol.NeedsStaging, protocol.NeedsTransfer
)

// The limits that a layer must keep to.
const MaxRanks, MaxExperts, MaxCapacity, MaxHidden = protocol.MaxRanks, protocol.MaxExperts, protocol.MaxCapacity, protocol.MaxHidden

// CallerOf names a pass of a buffer's layer. Layers are numbered from 0, in the order in which they were built.
func CallerOf(layer int, backward bool) Caller { return protocol.CallerOf(layer, backward) }
