package jit

// Publish puts any bytes in the cache as the program's code for Hopper.
func (p Program) Publish(cubin []byte) error {
	compiler, err := OpenCompiler()
	if err != nil {
		return err
	}
	return p.entry(compiler, Hopper).write(cubin)
}

// KernelNames lists those of a cubin.
var KernelNames = kernelNames
