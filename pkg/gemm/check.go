package gemm

import "moego/pkg/tensor"

// check applies the same rules on every device, so that what runs on the CPU also runs on a GPU.
func (p *Problem) check() error {
	c := tensor.CheckOn(p.A.Values.Device, p.A.Values.Name)
	p.checkKinds(&c)
	if c.Err != nil {
		return c.Err
	}
	p.checkSizes(&c)
	p.checkLayout(&c)
	if p.Gating.On && c.Err == nil {
		p.checkGating(&c)
	}
	if p.RaggedK {
		p.checkRaggedK(&c)
	}
	if p.Signals.Present() && c.Err == nil {
		p.checkSignals(&c)
	}
	if c.Err != nil || p.D.Count() == 0 {
		return c.Err
	}
	p.checkOutput(&c)
	p.checkAliasing(&c)
	if p.fp8() && p.A.Values.Count() > 0 {
		p.checkScales(&c)
	}
	return c.Err
}

func dimsOf(grouped bool) int {
	if grouped {
		return 3
	}
	return 2
}

func (p *Problem) checkKinds(c *tensor.Check) {
	groupedA, groupedB, groupedD := p.Form.grouped()
	aDims, bDims := dimsOf(groupedA), dimsOf(groupedB)
	if p.Form == PackedKGrouped {
		aDims, bDims = p.A.Values.Dims, p.B.Values.Dims
	}
	p.checkOperands(c, aDims, bDims)
	if p.Gating.On {
		c.Kind(&p.D, p.gatedOutput(), dimsOf(groupedD))
	} else if p.D.DType != tensor.BFloat16 && p.D.DType != tensor.Float32 {
		c.Failf("%s has dtype %v, but must have dtype bfloat16 or float32", p.D.Name, p.D.DType)
	}
	c.Kind(&p.D, p.D.DType, dimsOf(groupedD))
}

func (p *Problem) checkSizes(c *tensor.Check) {
	a, b := &p.A.Values, &p.B.Values
	if p.Form == PackedKGrouped {
		p.checkPackedSizes(c)
		return
	}
	if groupedA, _, _ := p.Form.grouped(); p.A.kSize() != p.k() || groupedA && a.Size(-3) != b.Size(-3) {
		c.Failf("%s has shape %s and %s has shape %s, but they must agree in all but their rows%s",
			a.Name, tensor.List(a.Shape[:a.Dims]), b.Name, tensor.List(b.Shape[:b.Dims]),
			map[bool]string{true: ", where an int8 counts as two values"}[p.A.fp4() || p.B.fp4()])
	}
	shape := [3]int{p.groups(), p.A.rows(), p.B.rows()}
	if p.Gating.On {
		shape[2] /= 2
	}
	if p.Sources.Present() {
		shape[1] = p.Sources.Count()
		p.checkSources(c)
	}
	c.Shape(&p.D, p.D.DType, shape[3-p.D.Dims:]...)
	if _, groupedB, _ := p.Form.grouped(); groupedB {
		c.Range("K, the last size of b,", p.k(), 1, maxSize)
	}
	c.Range("K, the last size of b,", p.k(), 0, maxSize)
}

func (p *Problem) checkPackedSizes(c *tensor.Check) {
	for _, operand := range [...]struct {
		values *tensor.View
		rows   int
	}{{&p.A.Values, p.m()}, {&p.B.Values, p.n()}} {
		v, shape := operand.values, operand.values.Shape
		c.Dense(v, v.DType, shape[:v.Dims]...)
		if v.Count() != operand.rows*p.hostKSize() {
			c.Failf("%s has %d elements, but must have %d rows of sum(ks_cpu) = %d", v.Name, v.Count(), operand.rows, p.hostKSize())
		}
		if v.Address()%tensor.VectorBytes != 0 {
			c.Failf("%s starts at address %#x, but must start at a multiple of %d bytes", v.Name, v.Address(), tensor.VectorBytes)
		}
	}
}

func (p *Problem) hostKSize() (sum int) {
	for _, kSize := range p.HostKSizes {
		sum += kSize
	}
	return sum
}

func (p *Problem) checkLayout(c *tensor.Check) {
	lowestHint := 0
	switch p.Form {
	case Dense, Batched:
		return
	case Contiguous:
		c.Dense(&p.Layout, tensor.Int32, p.m())
	case Offsets:
		c.Dense(&p.Layout, tensor.Int64, p.groups()+1)
		c.Range("in b, the number of groups", p.groups(), 0, maxSize/32)
	case PackedKGrouped: // only the host's sizes are read
		if p.Layout.Present() {
			c.Dense(&p.Layout, tensor.Int32, p.groups())
		}
	default:
		c.Dense(&p.Layout, tensor.Int32, p.groups())
	}
	if p.Form == Masked || p.Form == Offsets {
		lowestHint = 1
	}
	c.Range("expected_m", p.ExpectedM, lowestHint, maxSize)
	c.Range("the alignment", p.Alignment, 1, maxSize)
	if p.Form.groupsAlongK() {
		p.checkHostKSizes(c)
	}
}

// checkHostKSizes keeps groups apart along K: a block of 128 that held two groups would mix them.
func (p *Problem) checkHostKSizes(c *tensor.Check) {
	if p.Form == KGroupedPsum {
		if !p.RaggedK {
			c.Multiple("with use_psum_layout, the alignment for contiguous layouts", p.Alignment, scaleBlock)
		}
		if len(p.HostKSizes) == 0 {
			return
		}
	}
	if len(p.HostKSizes) != p.groups() {
		c.Failf("ks_cpu has %d entries, but must have one for each of the %d groups of d", len(p.HostKSizes), p.groups())
	}
	for _, kSize := range p.HostKSizes {
		c.Range("an entry of ks_cpu", kSize, 0, maxSize)
		c.Multiple("an entry of ks_cpu", kSize, scaleBlock)
	}
	if p.Form == KGrouped && p.hostKSize() > p.k() {
		c.Failf("ks_cpu adds up to %d, but a and b have only %d rows", p.hostKSize(), p.k())
	}
}

func (p *Problem) checkOutput(c *tensor.Check) {
	c.Range("M, the number of rows of d,", p.m(), 0, maxSize)
	c.Range("N, the number of columns of d,", p.n(), 0, maxSize)
	c.Range("in b or d, the number of groups", p.groups(), 1, maxSize)
	c.Multiple("N, the number of columns of d,", p.n(), tensor.VectorBytes/p.D.DType.Bytes())
	c.AlignedRows(&p.D)
	c.NoOverlap(&p.D)
	shape := p.D.Shape
	if p.Form.groupsAlongK() {
		c.Dense(&p.D, p.D.DType, shape[:3]...)
	}
	if !p.C.Present() {
		return
	}
	if p.hasBias() {
		shape[0] = 1
	}
	c.Shape(&p.C, p.D.DType, shape[:p.D.Dims]...)
	if p.hasBias() && p.C.Data == p.D.Data && p.m() > 1 && p.n() > 0 {
		c.Failf("c is a bias that starts where d does, but must lie apart from d")
	}
	for i := -p.D.Dims; i < 0 && p.C.Data == p.D.Data; i++ {
		if p.C.Stride(i) != p.D.Stride(i) {
			c.Failf("c starts where d does with strides %s, but then must have d's strides %s",
				tensor.List(p.C.Strides[:p.C.Dims]), tensor.List(p.D.Strides[:p.D.Dims]))
		}
	}
}

// checkAliasing covers the inputs that are never copied: they could be overwritten before they have been read.
func (p *Problem) checkAliasing(c *tensor.Check) {
	apart := func(v *tensor.View, applies bool) {
		if applies && v.Present() && v.MayOverlap(&p.D) {
			c.Failf("%s at address %#x overlaps d at %#x, but must lie apart from it", v.Name, v.Address(), p.D.Address())
		}
	}
	apart(&p.C, p.C.Data != p.D.Data)
	apart(&p.A.Scales, true)
	apart(&p.B.Scales, true)
	apart(&p.Layout, true)
	apart(&p.DeviceAlpha, true)
	apart(&p.A.Values, p.Form == PackedKGrouped)
	apart(&p.B.Values, p.Form == PackedKGrouped)
}

func (p *Problem) checkScales(c *tensor.Check) {
	groupedA, groupedB, _ := p.Form.grouped()
	aRows := p.m()
	if p.Form == Offsets {
		aRows = max(offsetScaleRow(p.m(), p.groups()), p.A.Scales.Size(-2))
	}
	if p.Sources.Present() {
		aRows = p.A.rows()
	}
	if p.Form.groupsAlongK() && p.A.packed() != p.B.packed() {
		c.Failf("%s has dtype %v and %s has dtype %v, but groups along K need the same for both",
			p.A.Scales.Name, p.A.Scales.DType, p.B.Scales.Name, p.B.Scales.DType)
	}
	if p.Form == PackedKGrouped {
		c.Kind(&p.A.Scales, tensor.Float32, 2)
	}
	matrices := func(o *Operand, grouped bool, rows int) {
		dtype := tensor.Float32
		if o.packed() {
			dtype = tensor.Int32
		}
		sharing, _ := p.extent(o)
		shape := [3]int{p.groups(), tensor.CeilDiv(rows, sharing), p.scaleWords(o)}
		c.Shape(&o.Scales, dtype, shape[3-dimsOf(grouped):]...)
	}
	matrices(&p.A, groupedA, aRows)
	matrices(&p.B, groupedB, p.bRows())
}

// wordK is the number of values along K that one word of an operand's scales covers.
func (p *Problem) wordK(o *Operand) int {
	_, scaleK := p.extent(o)
	if o.packed() {
		return 4 * scaleK
	}
	return scaleK
}

// scaleWords is the length along K that an operand's scales must have.
func (p *Problem) scaleWords(o *Operand) (words int) {
	wordK := p.wordK(o)
	if !p.Form.groupsAlongK() {
		return tensor.CeilDiv(p.k(), wordK)
	}
	// Each group starts a new word, and there may be more than are used. Under KGroupedPsum only the device can tell.
	for i := 0; i < len(p.HostKSizes) && p.Form != KGroupedPsum; i++ {
		words += tensor.CeilDiv(p.HostKSizes[i], wordK)
	}
	return max(words, p.A.Scales.Size(-1))
}

// scalesMayBePadded says that the scales have room for the layout of newer DeepGEMMs, in which they cover each group's
// padding along K too. Nothing in a call tells the two layouts apart, so a group that they differ on is then a fault.
func (p *Problem) scalesMayBePadded() bool {
	if p.Form != KGroupedPsum || !p.fp8() || p.KnownCompact {
		return false
	}
	kSizes, words := p.HostKSizes, 0
	if len(kSizes) == 0 {
		kSizes = []int{p.k()}
	}
	for _, kSize := range kSizes {
		words += tensor.CeilDiv(tensor.Align(kSize, p.Alignment), p.wordK(&p.A))
	}
	return p.A.Scales.Size(-1) >= words
}

// scaleBlocks is the number of blocks along K that the scales have room for.
func (p *Problem) scaleBlocks() int {
	if p.hasWordPerBlock() { // B has no spare words, even if A's last one has spare bytes
		return p.k() / scaleBlock
	}
	if p.A.packed() {
		return min(maxSize, 4*p.A.Scales.Size(-1))
	}
	return min(maxSize, p.A.Scales.Size(-1))
}
