// The NVRTC calls that moego makes, declared by hand so that building needs no toolkit.
#pragma once

#include <stddef.h>

// Opens the library and reports its version. Returns NULL, or what went wrong.
const char* nvrtc_open(const char* path, int* major, int* minor);

// The caller frees both `cubin`, which is NULL after a failure, and `log`.
typedef struct {
  char *cubin, *log;
  size_t cubin_bytes;
} Compiled;

Compiled nvrtc_compile(const char* source, int header_count, char** headers, char** header_names, int option_count,
                       char** options);
