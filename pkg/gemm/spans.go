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

// badLayout is each form's fault for an entry of Layout that is out of range.
var badLayout = [Batched + 1]fault.Kind{
	Masked:   entryRule("masked_m", "from 0 to the number of rows of each group of a"),
	Labelled: entryRule("grouped_layout", "-1, or from 0 to the number of groups of b less one"),
	RowEnds:  entryRule("grouped_layout", "from the previous group's end, rounded up to the alignment, to the number of rows of a"),
	Offsets: fault.Define(func(group int, end uint32) error {
		return fmt.Errorf("offsets[%d] is %d, but offsets must start at 0 and rise to at most the number of rows of lhs",
			group+1, int32(end))
	}),
	Depths:    entryRule("grouped_layout", "a multiple of 128 that keeps the group inside a, b and their scales"),
	DepthEnds: entryRule("grouped_layout", "at least the previous group's aligned end, and keep the group inside a, b and their scales"),
}

// span is a part of the output that has one group's operands; padding has no depth, and so becomes zeros.
// This file is the CPU's twin of spans.cuh.
type span struct {
	group, firstRow, rows          int
	firstK, depth                  int
	firstScaleRow, firstScaleBlock int
}

// spans reads a Layout that is on the CPU.
func (p *Problem) spans() (spans []span, err error) {
	if p.Form == Labelled {
		return p.labelledSpans()
	}
	nextK, nextScaleBlock := 0, 0
	for group := range p.groups() {
		s, entry, valid := p.readSpan(group, nextK)
		if p.Form.groupsAlongK() {
			s.firstScaleBlock, nextK = nextScaleBlock, s.firstK+s.depth
			if nextScaleBlock += tensor.CeilDiv(s.depth, int(p.encoding(&p.A).Depth)); p.A.packed() {
				nextScaleBlock = tensor.Align(nextScaleBlock, 4)
			}
			valid = valid && (!p.fp8() || nextScaleBlock <= p.scaleBlocks())
		}
		if !valid {
			return nil, badLayout[p.Form].Err(group, uint32(entry))
		}
		if s.depth > 0 {
			spans = append(spans, s)
		}
		if end := s.firstRow + s.rows; p.ZeroesGaps && s.rows > 0 {
			spans = append(spans, span{firstRow: end, rows: min(tensor.Align(end, p.Alignment), p.m()) - end})
		}
	}
	return spans, nil
}

func (p *Problem) readSpan(group, nextK int) (s span, entry int, valid bool) {
	s = span{group: group, rows: p.m(), depth: p.k()}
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
	if entry = int(entries[group]); group > 0 {
		previous = int(entries[group-1])
	}
	start := tensor.Align(previous, p.Alignment)
	switch p.Form {
	case Masked:
		s.rows, valid = entry, 0 <= entry && entry <= p.m()
	case RowEnds:
		s.firstRow, s.firstScaleRow, s.rows = start, start, max(0, entry-start)
		valid = (entry == previous || entry >= start) && (s.rows == 0 || entry <= p.m())
	case Depths:
		s.firstK, s.depth = nextK, entry
		valid = entry >= 0 && entry%scaleBlock == 0 && nextK+entry <= p.k()
	default:
		s.firstK, s.depth = start, max(0, entry-start)
		valid = (entry == previous || entry >= start) && (s.depth == 0 || entry <= p.k())
	}
	return s, entry, valid
}

func (p *Problem) labelledSpans() (spans []span, err error) {
	labels := tensor.Elements[int32](&p.Layout)
	for row, label := range labels {
		switch {
		case label < -1 || int(label) >= p.groups():
			return nil, badLayout[Labelled].Err(row, uint32(label))
		case row > 0 && label == labels[row-1]:
			spans[len(spans)-1].rows++
		case label == -1:
			spans = append(spans, span{firstRow: row, rows: 1})
		default:
			spans = append(spans, span{group: int(label), firstRow: row, firstScaleRow: row, rows: 1, depth: p.k()})
		}
	}
	return spans, nil
}
