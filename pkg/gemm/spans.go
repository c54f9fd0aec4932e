package gemm

import (
	"fmt"

	"moego/pkg/fault"
	"moego/pkg/tensor"
)

func entryRule(name, rule string) fault.Kind {
	return fault.Define(func(index int, value uint32) error {
		return fmt.Errorf("%s[%d] is %d, but must be %s", name, index, int32(value), rule)
	})
}

const kEndRule = "at least the previous group's aligned end, and keep the group inside a, b and their scales"

// badLayout is each form's fault for an entry of Layout that is out of range.
var badLayout = [Batched + 1]fault.Kind{
	Masked:     entryRule("masked_m", "from 0 to the number of rows of each group of a"),
	Contiguous: entryRule("grouped_layout", "-1, or from 0 to the number of groups of b less one"),
	Psum:       entryRule("grouped_layout", "from the previous group's end, rounded up to the alignment, to the number of rows of a"),
	Offsets: fault.Define(func(group int, end uint32) error {
		hint := ""
		if group == 0 { // the record has no room for the group's start
			hint = ". If that entry is in range, offsets[0] is not 0"
		}
		return fmt.Errorf("offsets[%d] is %d, but offsets must start at 0 and rise to at most the number of rows of lhs%s",
			group+1, int32(end), hint)
	}),
	KGrouped:     entryRule("grouped_layout", "a multiple of 128 that keeps the group inside a, b and their scales"),
	KGroupedPsum: entryRule("grouped_layout", kEndRule),
}

var badOrPaddedKEnd = entryRule("grouped_layout", kEndRule+". Scales that cover each group's padding are not "+
	"supported; if these only have spare rows at their end, pass use_padded_sf_layout=False")

func (p *Problem) layoutFault() fault.Kind {
	if p.scalesMayBePadded() {
		return badOrPaddedKEnd
	}
	return badLayout[p.Form]
}

// span is a part of the output that has one group's operands; padding has no K, and so becomes zeros.
// This file is the CPU's twin of spans.cuh.
type span struct {
	group, firstRow, rows          int
	firstK, kSize                  int
	firstScaleRow, firstScaleBlock int
	bad                            bool // its rows cannot be computed, and become NaN
}

// spans reads a Layout that is on the CPU. The error is for its first bad entry, and the spans hold even then.
func (p *Problem) spans() (spans []span, err error) {
	if p.Form == Contiguous {
		return p.contiguousSpans()
	}
	nextK, nextScale, mayBePadded := 0, 0, p.scalesMayBePadded()
	for group := range p.groups() {
		s, entry, valid := p.readSpan(group, nextK)
		if p.Form.groupsAlongK() {
			scales := p.scaleCount(s.kSize)
			s.firstScaleBlock, nextK, nextScale = nextScale, s.firstK+s.kSize, nextScale+scales
			valid = valid && (!p.fp8() || nextScale <= p.scaleBlocks())
			valid = valid && (!mayBePadded || scales == p.scaleCount(tensor.Align(s.kSize, p.Alignment)))
		}
		if !valid && err == nil {
			err = p.layoutFault().Err(group, uint32(entry))
		}
		switch {
		case !valid && (p.Form == Psum || p.Form == Offsets):
			first := p.previousEnd(group)
			return append(spans, span{firstRow: first, rows: p.m() - first, bad: true}), err
		case !valid, err != nil && p.Form.groupsAlongK():
			spans = append(spans, span{group: group, rows: p.m(), bad: true})
		case s.kSize > 0:
			spans = append(spans, s)
		}
		if end := s.firstRow + s.rows; p.ZeroesGaps && s.rows > 0 {
			spans = append(spans, span{firstRow: end, rows: min(tensor.Align(end, p.Alignment), p.m()) - end})
		}
	}
	return spans, err
}

// scaleCount is the number of scales along K that a group takes up: packed ones fill whole words.
func (p *Problem) scaleCount(kSize int) int {
	count := tensor.CeilDiv(kSize, int(p.encoding(&p.A).ScaleK))
	if p.A.packed() {
		return tensor.Align(count, 4)
	}
	return count
}

// previousEnd is the row where the good groups before this one end, under Psum or Offsets.
func (p *Problem) previousEnd(group int) int {
	switch {
	case group == 0:
		return 0
	case p.Form == Offsets:
		return tensor.Elements[int](&p.Layout)[group]
	}
	return min(int(tensor.Elements[int32](&p.Layout)[group-1]), p.m())
}

func (p *Problem) readSpan(group, nextK int) (s span, entry int, valid bool) {
	s = span{group: group, rows: p.m(), kSize: p.k()}
	switch p.Form {
	case Dense, Batched:
		return s, 0, true
	case Offsets:
		offsets := tensor.Elements[int](&p.Layout)
		first, end := offsets[group], offsets[group+1]
		s.firstRow, s.rows, s.firstScaleRow = first, end-first, offsetScaleRow(first, group)
		return s, end, offsets[0] == 0 && first <= end && end <= p.m()
	}
	entries, previous := tensor.Elements[int32](&p.Layout), 0
	entry = int(entries[group])
	if group > 0 {
		previous = int(entries[group-1])
	}
	start := tensor.Align(previous, p.Alignment)
	switch p.Form {
	case Masked:
		s.rows, valid = entry, 0 <= entry && entry <= p.m()
	case Psum:
		s.firstRow, s.firstScaleRow, s.rows = start, start, max(0, entry-start)
		valid = (entry == previous || entry >= start) && (s.rows == 0 || entry <= p.m())
	case KGrouped:
		s.firstK, s.kSize = nextK, entry
		valid = entry >= 0 && entry%scaleBlock == 0 && nextK+entry <= p.k()
	default:
		s.firstK, s.kSize = start, max(0, entry-start)
		valid = (entry == previous || entry >= start) && (s.kSize == 0 || entry <= p.k())
	}
	return s, entry, valid
}

func (p *Problem) contiguousSpans() (spans []span, err error) {
	labels := tensor.Elements[int32](&p.Layout)
	for row, label := range labels {
		switch {
		case row > 0 && label == labels[row-1]:
			spans[len(spans)-1].rows++
		case label < -1 || int(label) >= p.groups():
			if err == nil {
				err = badLayout[Contiguous].Err(row, uint32(label))
			}
			spans = append(spans, span{firstRow: row, rows: 1, bad: true})
		case label == -1:
			spans = append(spans, span{firstRow: row, rows: 1})
		default:
			spans = append(spans, span{group: int(label), firstRow: row, firstScaleRow: row, rows: 1, kSize: p.k()})
		}
	}
	return spans, err
}
