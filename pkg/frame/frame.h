// The call frame: what the C shim hands to a Go entry point, and what comes back.
#pragma once

#include <stdint.h>

enum { FRAME_MAX_ARGUMENTS = 24, FRAME_MAX_RESULTS = 8, FRAME_MAX_DIMS = 6, FRAME_TYPE_NAME_BYTES = 32 };

enum {
  ARGUMENT_NONE,
  ARGUMENT_BOOL,
  ARGUMENT_INT,
  ARGUMENT_FLOAT,
  ARGUMENT_TEXT,
  ARGUMENT_TENSOR,
  ARGUMENT_REFUSED_TENSOR,  // whose values are not plainly in its storage; its text says why
  ARGUMENT_OTHER,
};

enum { STATUS_OK, STATUS_RUNTIME_ERROR, STATUS_TYPE_ERROR, STATUS_MISSING_RANKS };

typedef struct {
  int32_t kind;
  int32_t dims;  // may exceed FRAME_MAX_DIMS, of which only the first are recorded
  int32_t device_type, device_index;
  uint8_t dtype_code, dtype_bits;
  uint16_t dtype_lanes;
  int64_t integer;  // a bool, an int, or the length of a text
  double real;
  void* data;  // a tensor's first element, or a text's UTF-8
  int64_t shape[FRAME_MAX_DIMS], strides[FRAME_MAX_DIMS];
  char type_name[FRAME_TYPE_NAME_BYTES];  // of an ARGUMENT_OTHER
} Argument;

typedef struct {
  int32_t argument_count, result_count;
  int32_t arguments_read;    // by Go
  int32_t must_release_gil;  // even in an entry that usually keeps it
  uintptr_t stream;          // PyTorch's current stream on the device of the first CUDA tensor
  char* text;                // a result or an error message; Go allocates it and the shim frees it
  int64_t results[FRAME_MAX_RESULTS];
  Argument arguments[FRAME_MAX_ARGUMENTS];
} Frame;
