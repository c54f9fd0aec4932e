"""The `vllm` command. Its worker kills itself in the middle of a step once the file `ENGINE_KILL_FILE` exists."""

import os
import signal

from support.engines import tracing


def die_when_asked(module):
    agree_on_step = module.sync_cudagraph_and_dp_padding

    def agree_and_die(*arguments, **keywords):
        result = agree_on_step(*arguments, **keywords)  # so the peer goes on to wait in a dispatch
        if os.path.exists(os.environ["ENGINE_KILL_FILE"]):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    module.sync_cudagraph_and_dp_padding = agree_and_die


# Here, because vLLM's workers import this module again.
tracing.install()
tracing.after_import("vllm.v1.worker.gpu.dp_utils", die_when_asked)

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
