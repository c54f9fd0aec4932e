package scale

import (
	"cmp"
	"fmt"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/fault"
	"moego/pkg/tensor"
)

var badEnd = fault.Define(func(group int, end uint32) error {
	return fmt.Errorf("psum_layout[%d] is %d, but must be from the previous entry, rounded up to the alignment, "+
		"to the number of rows", group, int32(end))
})

// Packing turns FP32 scales [mn, s], or a stack of them, into MN-major words of four UE8M0 exponents along s.
type Packing struct {
	Scales       tensor.View
	Rows         int         // of the result
	RowsPerScale int         // how many of those each row of Scales fills
	Ends         tensor.View // optional end offsets of groups; rows outside them are not read, and become 0
	Alignment    int         // of each group's start
}

// Layout returns the shape and the strides of the result.
func (p *Packing) Layout() (shape, strides []int, err error) {
	sf := &p.Scales
	c := checkMatrices(sf)
	c.Range("the number of rows of sf", p.Rows, 0, maxSize)
	c.Range("the last size of sf", sf.Size(-1), 0, maxSize)
	c.Range("the number of rows to a scale", p.RowsPerScale, 1, maxSize)
	if p.Ends.Present() {
		checkGroups(&c, &p.Ends)
		c.Range("the alignment", p.Alignment, 1, maxSize)
		if sf.Size(-3) != 1 {
			c.Failf("%s has shape %s, but must be one matrix when %s is given", sf.Name, tensor.List(sf.Shape[:sf.Dims]), p.Ends.Name)
		}
	}
	if c.Err != nil {
		return nil, nil, c.Err
	}
	c.Shape(sf, tensor.Float32, []int{sf.Size(-3), tensor.CeilDiv(p.Rows, p.RowsPerScale), sf.Size(-1)}[3-sf.Dims:]...)
	shape = []int{sf.Size(-3), p.Rows, words(sf.Size(-1))}[3-sf.Dims:]
	return shape, mnMajorStrides(sf.Dims, p.Rows, words(sf.Size(-1))), c.Err
}

// Run fills a tensor that has the Layout. On a GPU it queues one kernel, and the next call reports any bad value.
func (p *Packing) Run(packed *tensor.View, stream cuda.Stream) error {
	shape, _, err := p.Layout()
	if err != nil {
		return err
	}
	c := tensor.CheckOn(p.Scales.Device, p.Scales.Name)
	c.Shape(packed, tensor.Int32, shape...)
	checkMNMajor(&c, packed)
	switch {
	case c.Err != nil || packed.Count() == 0:
		return c.Err
	case packed.Device == tensor.CPU:
		return p.runOnCPU(packed)
	}
	return p.runOnGPU(packed, stream)
}

// paddingRows marks the rows that are in no group.
func (p *Packing) paddingRows() ([]bool, error) {
	padding, ends := make([]bool, p.Rows), tensor.Elements[int32](&p.Ends)
	for row := range padding {
		padding[row] = p.Ends.Present()
	}
	for group, end := range ends {
		start, size := spanOf(ends, group, p.Alignment)
		if size < 0 || size > 0 && int(end) > p.Rows {
			return nil, badEnd.Err(group, uint32(end))
		}
		if size > 0 {
			clear(padding[start:end])
		}
	}
	return padding, nil
}

func (p *Packing) runOnCPU(packed *tensor.View) error {
	const stripRows = 256
	padding, err := p.paddingRows()
	if err != nil {
		return err
	}
	strips := tensor.CeilDiv(p.Rows, stripRows)
	errs := make([]error, packed.Size(-3)*strips)
	cpu.Parallel(len(errs), func(index int) {
		matrix, first := index/strips, index%strips*stripRows
		for row := first; row < min(p.Rows, first+stripRows) && errs[index] == nil; row++ {
			errs[index] = p.packRow(packed, matrix, row, padding[row])
		}
	})
	return cmp.Or(errs...)
}

func (p *Packing) packRow(packed *tensor.View, matrix, row int, padding bool) (err error) {
	sf, sourceRow := &p.Scales, row/p.RowsPerScale
	for word := 0; word < packed.Size(-1) && err == nil; word++ {
		target, column := (*uint32)(packed.At(matrix, row, word)), word*scalesPerWord
		if padding {
			*target = 0
		} else {
			*target, err = packWord(sf, sf.At(matrix, sourceRow, column), sourceRow, sf.Size(-1)-column, false)
		}
	}
	return err
}
