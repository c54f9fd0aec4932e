#include "nvrtc.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static int (*version)(int*, int*);
static const char* (*describe)(int);
static int (*create)(void**, const char*, const char*, int, char**, char**);
static int (*compile)(void*, int, char**);
static int (*log_size)(void*, size_t*);
static int (*get_log)(void*, char*);
static int (*cubin_size)(void*, size_t*);
static int (*get_cubin)(void*, char*);
static int (*destroy)(void**);
static int (*count_archs)(int*);
static int (*get_archs)(int*);

const char* nvrtc_open(const char* path, int* major, int* minor) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library || !(version = dlsym(library, "nvrtcVersion")) || !(describe = dlsym(library, "nvrtcGetErrorString")) ||
      !(create = dlsym(library, "nvrtcCreateProgram")) || !(compile = dlsym(library, "nvrtcCompileProgram")) ||
      !(log_size = dlsym(library, "nvrtcGetProgramLogSize")) || !(get_log = dlsym(library, "nvrtcGetProgramLog")) ||
      !(cubin_size = dlsym(library, "nvrtcGetCUBINSize")) || !(get_cubin = dlsym(library, "nvrtcGetCUBIN")) ||
      !(destroy = dlsym(library, "nvrtcDestroyProgram")) ||
      !(count_archs = dlsym(library, "nvrtcGetNumSupportedArchs")) ||
      !(get_archs = dlsym(library, "nvrtcGetSupportedArchs"))) {
    return dlerror();
  }
  version(major, minor);
  return NULL;
}

int nvrtc_list_archs(int** archs) {
  int count = 0;
  count_archs(&count);
  get_archs(*archs = calloc(count, sizeof(int)));
  return count;
}

// During its first compile NVRTC takes these signals over, and exits on the first two. It then puts their handlers back
// without their flags, so that Ctrl-C no longer interrupts a system call and a handler may run on a goroutine's stack.
// An empty program gets that over with quickly.
static void start_compiler(void) {
  enum { COUNT = 3 };
  static const int signals[COUNT] = {SIGINT, SIGTERM, SIGXFSZ};
  struct sigaction actions[COUNT];
  void* program;
  if (create(&program, "", "empty.cu", 0, NULL, NULL)) return;
  for (int i = 0; i < COUNT; i++) sigaction(signals[i], NULL, &actions[i]);
  compile(program, 0, NULL);
  for (int i = 0; i < COUNT; i++) sigaction(signals[i], &actions[i], NULL);
  destroy(&program);
}

Compiled nvrtc_compile(const char* source, int header_count, char** headers, char** header_names, int option_count,
                       char** options) {
  static pthread_once_t started = PTHREAD_ONCE_INIT;
  pthread_once(&started, start_compiler);
  Compiled result = {0};
  void* program;
  int status = create(&program, source, "kernel.cu", header_count, headers, header_names);
  if (status) return (Compiled){.log = strdup(describe(status))};
  status = compile(program, option_count, options);
  size_t bytes = 0;
  log_size(program, &bytes);
  result.log = bytes > 1 ? malloc(bytes) : strdup(describe(status));
  if (bytes > 1) get_log(program, result.log);
  if (!status && !cubin_size(program, &result.cubin_bytes)) {
    result.cubin = malloc(result.cubin_bytes);
    get_cubin(program, result.cubin);
  }
  destroy(&program);
  return result;
}
