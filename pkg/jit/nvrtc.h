// The NVRTC calls that moego makes, declared by hand so that building needs no toolkit.
#pragma once

#include <stddef.h>

// Opens the library and reports its version. Returns NULL, or what went wrong.
const char* nvrtc_open(const char* path, int* major, int* minor);

// Lists the architectures that it can compile for, such as 90, and returns their number. The caller frees the list.
int nvrtc_list_archs(int** archs);

// The caller frees both `cubin`, which is NULL after a failure, and `log`.
typedef struct {
  char *cubin, *log;
  size_t cubin_bytes;
} Compiled;

Compiled nvrtc_compile(const char* source, int header_count, char** headers, char** header_names, int option_count,
                       char** options);
