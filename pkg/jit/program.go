// Package jit compiles the embedded CUDA sources with NVRTC, and keeps the results on disk.
package jit

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"

	"moego/kernels"
	"moego/pkg/cuda"
)

// Program is an embedded source file and the constants that specialise it.
type Program struct {
	File      string
	Constants map[string]any // each becomes a macro
	Structs   Structs
	Portable  bool // runs on Ampere and all that followed, not only on Hopper
	Posing    int  // if not 0, the source takes its architecture to be this older one
}

type header struct{ name, text string }

var headers = sync.OnceValue(func() (all []header) {
	names, _ := fs.Glob(kernels.Sources, "*/*") // an embedded tree cannot fail to read
	for _, name := range names {
		text, _ := kernels.Sources.ReadFile(name)
		all = append(all, header{name, string(text)})
	}
	return all
})

func options(arch int) []string {
	target := fmt.Sprintf("--gpu-architecture=sm_%d", arch)
	if arch >= Hopper {
		target += "a" // which has Hopper's wgmma, and Blackwell's conversion to E2M1
	}
	return []string{target, "--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"}
}

func (p Program) source(arch int) string {
	var text strings.Builder
	fmt.Fprintf(&text, "#define ARCH %d\n", cmp.Or(p.Posing, arch))
	text.WriteString(p.Structs.source())
	for _, name := range slices.Sorted(maps.Keys(p.Constants)) {
		fmt.Fprintf(&text, "#define %s %v\n", name, p.Constants[name])
	}
	fmt.Fprintf(&text, "#include %q\n", p.File)
	return text.String()
}

// Compile builds the program without the cache. It returns the cubin and ptxas's report, and needs no GPU.
func (p Program) Compile(arch int, moreOptions ...string) (cubin []byte, report string, err error) {
	compiler, err := OpenCompiler()
	if err != nil {
		return nil, "", err
	}
	if err := compiler.Targets(arch); err != nil {
		return nil, "", err
	}
	if cubin, report, err = compiler.compile(p.source(arch), headers(), append(options(arch), moreOptions...)); err != nil {
		err = fmt.Errorf("NVRTC %d.%d could not compile %s:\n%w", compiler.Major, compiler.Minor, p.File, err)
	}
	return cubin, report, err
}

// entry's key has no path in it, so that a moved install finds its kernels.
func (p Program) entry(compiler *Compiler, arch int) cacheEntry {
	key := sha256.Sum256(fmt.Append(nil, compiler.Major, compiler.Minor, options(arch), p.source(arch), headers()))
	return cacheEntry{folder: CacheFolder(), key: key, user: os.Geteuid()}
}

// Cubin returns the program's code from the disk cache, compiling it if need be.
func (p Program) Cubin(arch int) ([]byte, error) {
	compiler, err := OpenCompiler()
	if err != nil {
		return nil, err
	}
	entry := p.entry(compiler, arch)
	removeStaleDrafts(entry.folder)
	if cubin, ok := entry.read(); ok {
		return cubin, nil
	}
	cubin, _, err := p.Compile(arch)
	if err == nil {
		_ = entry.write(cubin) // a read-only or full cache costs only a compile in the next process
	}
	return cubin, err
}

// Load compiles the program if need be, loads it on a device and returns the named kernels.
func (p Program) Load(device *cuda.Device, sharedBytes int, names ...string) ([]cuda.Kernel, error) {
	cubin, err := p.cubinFor(device)
	if err != nil {
		return nil, err
	}
	return load(device, cubin, sharedBytes, names)
}

// Kernels are all those of a program, by their names less the prefix moego_.
type Kernels map[string]cuda.Kernel

// LoadAll is Load for every kernel that the source defines.
func (p Program) LoadAll(device *cuda.Device, sharedBytes int) (Kernels, error) {
	cubin, err := p.cubinFor(device)
	if err != nil {
		return nil, err
	}
	names, byName := kernelNames(cubin), Kernels{}
	found, err := load(device, cubin, sharedBytes, names)
	for i, name := range names {
		byName[strings.TrimPrefix(name, "moego_")] = found[i]
	}
	return byName, err
}

var codeSection = regexp.MustCompile(`\x00\.text\.(moego_\w+)`)

// kernelNames reads them from the names of a cubin's sections. Only newer drivers can list a module's kernels.
func kernelNames(cubin []byte) (names []string) {
	for _, match := range codeSection.FindAllSubmatch(cubin, -1) {
		names = append(names, string(match[1]))
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (p Program) cubinFor(device *cuda.Device) ([]byte, error) {
	if err := p.RunsOn(device); err != nil {
		return nil, err
	}
	p.Posing = device.Arch
	return p.Cubin(device.RealArch)
}

func load(device *cuda.Device, cubin []byte, sharedBytes int, names []string) ([]cuda.Kernel, error) {
	found := make([]cuda.Kernel, len(names))
	return found, device.SetUp(func() error {
		module, err := cuda.LoadModule(cubin)
		for i := 0; i < len(names) && err == nil; i++ {
			found[i], err = module.Kernel(names[i], sharedBytes)
			found[i].Waits = device.Arch >= Hopper
		}
		return err
	})
}
