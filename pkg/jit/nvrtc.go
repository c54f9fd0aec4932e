package jit

// #cgo LDFLAGS: -ldl
// #include <dlfcn.h>
// #include <stdlib.h>
// #include "nvrtc.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"sync"
	"unsafe"

	"moego/pkg/env"
)

// Compiler describes the NVRTC in use.
type Compiler struct {
	Path         string
	Major, Minor int
	Archs        []int // that it can compile for
}

var nvrtc struct {
	sync.Mutex
	suggested string
	opened    *Compiler
}

// SuggestCompiler names the NVRTC library to open unless MOEGO_NVRTC names another.
func SuggestCompiler(path string) {
	nvrtc.Lock()
	defer nvrtc.Unlock()
	nvrtc.suggested = path
}

// OpenCompiler opens NVRTC. After a failure it tries again, so that setting MOEGO_NVRTC can mend it.
func OpenCompiler() (*Compiler, error) {
	nvrtc.Lock()
	defer nvrtc.Unlock()
	if nvrtc.opened != nil {
		return nvrtc.opened, nil
	}
	runtime.LockOSThread() // the loader's message belongs to the thread
	defer runtime.UnlockOSThread()
	path := cmp.Or(env.Get("MOEGO_NVRTC"), nvrtc.suggested, "libnvrtc.so")
	var strings cStrings
	defer strings.free()
	var major, minor C.int
	if message := C.nvrtc_open(strings.add(path), &major, &minor); message != nil {
		return nil, fmt.Errorf("NVRTC was not found (%s): install a CUDA build of PyTorch, which brings it, "+
			"or set MOEGO_NVRTC to the library's path", C.GoString(message))
	}
	// NVRTC opens its other half by name alone, which fails in a wheel's folder unless that is loaded already.
	C.dlopen(strings.add(filepath.Join(filepath.Dir(path), fmt.Sprintf("libnvrtc-builtins.so.%d.%d", major, minor))), C.RTLD_NOW)
	nvrtc.opened = &Compiler{Path: path, Major: int(major), Minor: int(minor), Archs: listArchs()}
	return nvrtc.opened, nil
}

func listArchs() (archs []int) {
	var list *C.int
	count := C.nvrtc_list_archs(&list)
	defer C.free(unsafe.Pointer(list))
	for _, arch := range unsafe.Slice(list, count) {
		archs = append(archs, int(arch))
	}
	return archs
}

func (*Compiler) compile(source string, headers []header, options []string) (cubin []byte, log string, err error) {
	var main, texts, names, flags cStrings
	defer func() { main.free(); texts.free(); names.free(); flags.free() }()
	for _, h := range headers {
		texts.add(h.text)
		names.add(h.name)
	}
	for _, option := range options {
		flags.add(option)
	}
	result := C.nvrtc_compile(main.add(source), C.int(len(texts)), &texts[0], &names[0], C.int(len(flags)), &flags[0])
	defer C.free(unsafe.Pointer(result.log))
	defer C.free(unsafe.Pointer(result.cubin))
	log = C.GoString(result.log)
	if result.cubin == nil {
		return nil, log, errors.New(log)
	}
	return C.GoBytes(unsafe.Pointer(result.cubin), C.int(result.cubin_bytes)), log, nil
}

type cStrings []*C.char

func (s *cStrings) add(text string) *C.char {
	*s = append(*s, C.CString(text))
	return (*s)[len(*s)-1]
}

func (s *cStrings) free() {
	for _, text := range *s {
		C.free(unsafe.Pointer(text))
	}
}
