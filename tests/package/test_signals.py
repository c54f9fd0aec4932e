"""C signal handlers that lack SA_ONSTACK, as uvloop's does, run on whatever stack they interrupt: a goroutine's too."""

import subprocess

from support.programs import run_python

HANDLERS = r"""
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

volatile long handled[NSIG];

static void handle(int number) {
  volatile char scratch[16 << 10];
  for (int i = 0; i < sizeof scratch; i += 8) scratch[i + 5] = 0x5a;
  handled[number]++;
}

// Every thread gets each signal in turn. Go would not let the last four be blocked on its own threads.
static void* fire(void* unused) {
  const int numbers[] = {SIGALRM, SIGUSR1, SIGCHLD, SIGPROF, SIGRTMIN, SIGURG};
  for (int i = 0; i < 6; i++) signal(numbers[i], handle);
  for (long round = 0;; round++) {
    DIR* threads = opendir("/proc/self/task");
    for (struct dirent* entry; (entry = readdir(threads));) {
      if (atoi(entry->d_name)) syscall(SYS_tgkill, getpid(), atoi(entry->d_name), numbers[round % 6]);
    }
    closedir(threads);
    usleep(500);
  }
}

void start_firing(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, fire, NULL);
}
"""

PROGRAM = """
import ctypes, os, signal, sys, time, torch, deep_gemm
from moego._runtime.core import core
from support.ranks import Shape, World

world, a, d = World(Shape(), "cpu"), torch.ones(8, 64).bfloat16(), torch.empty(8, 8).bfloat16()
handlers = ctypes.CDLL(sys.argv[1])
handlers.start_firing()
deadline = time.monotonic() + 3
while time.monotonic() < deadline:
    world.round_trip()
    for _ in range(200):
        deep_gemm.bf16_gemm_nt(a, a, d.zero_())
        assert d[7, 7] == 64
        core.FindDomain(0, "[" + ",".join([core.Locate(-1, False)] * 64) + "]")  # which makes Go's collector run
handled = (ctypes.c_long * signal.NSIG).in_dll(handlers, "handled")
print(sum(count > 0 for count in handled), signal.pthread_sigmask(signal.SIG_BLOCK, []), flush=True)
os._exit(0)
"""


def test_handlers_installed_after_the_first_call_run_and_harm_nothing(tmp_path):
    library = tmp_path / "handlers.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-pthread", "-o", library, "-xc", "-"], input=HANDLERS.encode(), check=True
    )
    assert run_python("-c", PROGRAM, str(library), timeout=100).stdout == "6 set()\n"
