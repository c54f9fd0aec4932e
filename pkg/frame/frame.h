// The call frame: what the C shim hands to a Go entry point, and what comes back.
#pragma once

#include <stdint.h>

enum { FRAME_MAX_ARGUMENTS = 48, FRAME_RESULT_WORDS = 256, FRAME_MAX_DIMS = 6, FRAME_TYPE_NAME_BYTES = 32 };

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

// A result is a run of 64-bit words: one of these kinds, and then what its comment lists.
enum {
  RESULT_NONE,
  RESULT_BOOL,     // 0 or 1
  RESULT_INT,      // the value
  RESULT_TEXT,     // a length in bytes, and the UTF-8, padded with zeros to whole words
  RESULT_INTS,     // a count, and the values
  RESULT_TENSORS,  // a count, and for each tensor: its dtype, its dims, its shape, its strides, and its name as a text
  RESULT_TUPLE,    // a count, and the results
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

// Go allocates `message` and `long_result`, and the shim frees them.
typedef struct {
  int32_t argument_count;
  int32_t must_release_gil;  // even in an entry that usually keeps it
  uintptr_t stream;          // PyTorch's current stream on the device of the first CUDA tensor
  char* message;             // of an error
  int64_t* long_result;      // in place of `result`, if that is too short
  int64_t result[FRAME_RESULT_WORDS];
  Argument arguments[FRAME_MAX_ARGUMENTS];
} Frame;
