// A GEMM's results where a forward pass has left them, and each slot's row there.
#pragma once

#include "moe/rows.cuh"

STRUCT(KeptRows);  // keptParams in pkg/moe/kept.go
