"""SGLang's HTTP server, with all of its ranks on the first GPU and all of its sockets on loopback."""

import os
import sys

from support.engines import tracing
from support.engines.loopback import HOST


def confine():
    from sglang.srt.distributed.device_communicators.triton_symm_mem_ag import MultimemAllGatherer
    from sglang.srt.managers import data_parallel_controller
    from sglang.srt.utils import network

    # NCCL shares a GPU only between ranks that seem to be on different hosts.
    os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
    data_parallel_controller.local_worker_gpu_id = first_gpu

    addresses, build_gatherer = network._get_addrinfos_for_bind, MultimemAllGatherer.__init__

    def loopback_addresses(host=None, port=0):
        return addresses(HOST, port)

    def without_multicast(self, *arguments, **keywords):  # which needs a GPU for each rank
        build_gatherer(self, *arguments, **keywords | {"enabled": False})

    network._get_addrinfos_for_bind, MultimemAllGatherer.__init__ = loopback_addresses, without_multicast


def first_gpu(*_arguments, **_keywords):
    return 0


# Here, because SGLang's workers import this module again.
tracing.install()
confine()

if __name__ == "__main__":
    from sglang import launch_server
    from sglang.srt.entrypoints import engine

    engine.compute_local_gpu_id = first_gpu
    launch_server.run_server(launch_server.prepare_server_args(sys.argv[1:]))
