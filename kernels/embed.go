// Package kernels embeds the CUDA sources, a folder for each family. The CPU's kernels are in kernels/cpu.
package kernels

import "embed"

// Sources holds every file that NVRTC may include.
//
//go:embed */*.cu */*.cuh
var Sources embed.FS
