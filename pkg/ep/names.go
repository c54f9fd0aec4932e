package ep

import "moego/pkg/ep/internal/protocol"

// The types that the backends share with this package's users.
//
//nolint:revive // the package protocol documents each
type (
	Config            = protocol.Config
	Call              = protocol.Call
	Layout            = protocol.Layout
	Operation         = protocol.Operation
	Format            = protocol.Format
	Reduction         = protocol.Reduction
	Rows              = protocol.Rows
	Handle            = protocol.Handle
	Sizes             = protocol.Sizes
	Routing           = protocol.Routing
	TileProgress      = protocol.TileProgress
	Destinations      = protocol.Destinations
	MaskEdit          = protocol.MaskEdit
	Request           = protocol.Request
	Need              = protocol.Need
	Caller            = protocol.Caller
	Flow              = protocol.Flow
	MissingRanksError = protocol.MissingRanksError
)

// A call's choices.
const (
	Dispatch = protocol.Dispatch
	Combine  = protocol.Combine
	Barrier  = protocol.Barrier

	MaxTag = protocol.MaxTag

	Slots = protocol.Slots
	Rings = protocol.Rings

	ByToken        = protocol.ByToken
	PackedByExpert = protocol.PackedByExpert
	PaddedByExpert = protocol.PaddedByExpert

	Plain              = protocol.Plain
	FP8                = protocol.FP8
	FP8PowersOfTwo     = protocol.FP8PowersOfTwo
	FP8PackedExponents = protocol.FP8PackedExponents
	NVFP4              = protocol.NVFP4
	NVFP4Exponents     = protocol.NVFP4Exponents
)

// What a call can stop for.
const (
	NeedsNothing  = protocol.NeedsNothing
	NeedsTime     = protocol.NeedsTime
	NeedsOutputs  = protocol.NeedsOutputs
	NeedsStaging  = protocol.NeedsStaging
	NeedsTransfer = protocol.NeedsTransfer
)

// The limits that a layer must keep to.
const (
	MaxRanks    = protocol.MaxRanks
	MaxExperts  = protocol.MaxExperts
	MaxCapacity = protocol.MaxCapacity
	MaxHidden   = protocol.MaxHidden
	MaxTopK     = protocol.MaxTopK
)

// RouteColumns is the number of words in a handle's route before its rows.
const RouteColumns = protocol.RouteColumns

// CallerOf names a pass of a buffer's layer. Layers are numbered from 0, in the order in which they were built.
func CallerOf(layer int, backward bool) Caller { return protocol.CallerOf(layer, backward) }
