package indexer

import (
	"errors"
	"fmt"
	"unsafe"

	"moego/pkg/fault"
	"moego/pkg/tensor"
)

var (
	badStart = fault.Define(func(row int, value uint32) error {
		return fmt.Errorf("cu_seq_len_k_start[%d] is %d, but must not be negative", row, int32(value))
	})
	badEnd = fault.Define(func(row int, value uint32) error {
		return fmt.Errorf("cu_seq_len_k_end[%d] is %d, but must be from 0 to the number of keys in kv", row, int32(value))
	})
	tooWide = fault.Define(func(row int, keys uint32) error {
		return fmt.Errorf("cu_seq_len_k_start and cu_seq_len_k_end give row %d %d keys, but may give it at most max_seqlen_k", row, keys)
	})
	badLength = fault.Define(func(request int, value uint32) error {
		return fmt.Errorf("context_lens[%d] has %d, but a length must be from 0 to max_context_len, and fit in block_table and kv_cache",
			request, int32(value))
	})
	badPage = fault.Define(func(request int, value uint32) error {
		return fmt.Errorf("block_table[%d] has %d within the request's length, but must have only pages of kv_cache there",
			request, int32(value))
	})
	stalled = fault.Define(func(int, uint32) error {
		return errors.New("internal error in moego: the attention indexer stalled, and its logits are incomplete")
	})
)

// rows says which keys each row of logits sees. It has the fields of Rows in kernels/indexer/rows.cuh.
type rows struct {
	starts                                        uint64 `cuda:"const int*"` // null with pages
	ends                                          uint64 `cuda:"const int*"`
	startStride, endRequestStride, endTokenStride int
	count, requests, requestTokens                int32
	leastEnd, keys, columns                       int32
	staggered                                     bool // a request has one length, which is its last token's
	compressed                                    bool // a row's first key lands in column 0
}

// keyRange is the keys from start up to end.
type keyRange struct{ start, end int }

func (r keyRange) empty() bool { return r.end <= r.start }

// spans counts from a multiple of 16 keys, as the GPU's kernels do.
func (r keyRange) spans() int { return tensor.CeilDiv(max(r.end-r.start&^15, 0), spanKeys) }

func (r keyRange) within(other keyRange) keyRange {
	return keyRange{max(r.start, other.start), min(r.end, other.end)}
}

// rowsOfLengths describes requests that see their first keys.
func rowsOfLengths(lengths *tensor.View, tokens, keys, columns int) rows {
	requests := lengths.Shape[0]
	r := rows{
		ends: lengths.Address(), endRequestStride: lengths.Strides[0], staggered: lengths.Dims == 1,
		count: int32(requests * tokens), requests: int32(requests), requestTokens: int32(tokens), keys: int32(keys), columns: int32(columns),
	}
	if !r.staggered {
		// An engine that counts back from a padding request's length of 0 gets this far.
		r.endTokenStride, r.leastEnd = lengths.Strides[1], int32(1-tokens)
	}
	return r
}

// rowsOfBounds describes unpaged rows, taken in groups of so many tokens.
func rowsOfBounds(starts, ends *tensor.View, groupTokens, keys, columns int) rows {
	count := starts.Size(-1)
	return rows{
		starts: starts.Address(), ends: ends.Address(),
		startStride: starts.Stride(-1), endRequestStride: groupTokens * ends.Stride(-1), endTokenStride: ends.Stride(-1),
		count: int32(count), requests: int32(tensor.CeilDiv(count, groupTokens)), requestTokens: int32(groupTokens),
		keys: int32(keys), columns: int32(columns),
	}
}

func int32At(address uint64, index int) int {
	return int(*(*int32)(unsafe.Add(*(*unsafe.Pointer)(unsafe.Pointer(&address)), 4*index)))
}

// The rest reads the tensors, and so is for the CPU.

func (r *rows) firstRow(request int) int { return request * int(r.requestTokens) }

func (r *rows) tokensOf(request int) int {
	return min(int(r.requestTokens), int(r.count)-r.firstRow(request))
}

func (r *rows) bounds(request, token int) (given keyRange) {
	if r.starts != 0 {
		given.start = int32At(r.starts, (r.firstRow(request)+token)*r.startStride)
	}
	given.end = int32At(r.ends, request*r.endRequestStride+token*r.endTokenStride)
	return given
}

func (r *rows) endFits(end int) bool { return end >= int(r.leastEnd) && end <= int(r.keys) }

// visible is empty for a row with bad bounds.
func (r *rows) visible(request, token int) keyRange {
	seen := r.bounds(request, token)
	if seen.start < 0 || !r.endFits(seen.end) || seen.end-seen.start > int(r.columns) {
		return keyRange{}
	}
	if r.staggered {
		seen.end -= int(r.requestTokens) - 1 - token
	}
	return seen
}

// hull is the keys that any of some tokens see.
func (r *rows) hull(request, firstToken, endToken int) keyRange {
	all := keyRange{maxKeys, 0}
	for token := firstToken; token < endToken; token++ {
		if seen := r.visible(request, token); !seen.empty() {
			all = keyRange{min(all.start, seen.start), max(all.end, seen.end)}
		}
	}
	return all
}

func (r *rows) checkBounds(request int) error {
	for token := range r.tokensOf(request) {
		given, row := r.bounds(request, token), r.firstRow(request)+token
		switch {
		case given.start < 0:
			return badStart.Err(row, uint32(given.start))
		case !r.endFits(given.end) && r.starts == 0:
			return badLength.Err(request, uint32(given.end))
		case !r.endFits(given.end):
			return badEnd.Err(row, uint32(given.end))
		case given.end-given.start > int(r.columns):
			return tooWide.Err(row, uint32(given.end-given.start))
		}
	}
	return nil
}
