"""Normal mode's tuning values."""

from dataclasses import dataclass

from moego._runtime.checks import check_ints
from moego._runtime.exchange.size_hints import normal_bytes


@dataclass
class Config:
    """`num_sms` is how many SMs a call takes. The chunk sizes are accepted and have no effect."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        check_ints(**vars(self))

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """A `num_nvl_bytes` through which any number of such rows streams at full speed."""
        return normal_bytes(hidden_bytes, num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Normal mode needs none: what crosses between hosts is borrowed from PyTorch, call by call."""
        check_ints(hidden_bytes=hidden_bytes, num_ranks=num_ranks)
        return 0
