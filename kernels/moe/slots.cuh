// Each top-k slot's row and weight, as a backward step takes them.
#pragma once

#include "common/basics.cuh"

STRUCT(Slots);  // slotsParams in pkg/moe/form_launch.go
