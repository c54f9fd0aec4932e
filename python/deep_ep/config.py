"""Normal mode's tuning values."""

from dataclasses import dataclass

from moego._runtime.checks import check_ints
from moego._runtime.exchange.size_hints import normal_bytes


@dataclass
class Config:
    """Tuning values for `Buffer.dispatch` and `Buffer.combine`, and the buffer sizes that those calls need.

    Args:
        num_sms: The number of SMs that a call takes. Ranks may differ.
        num_max_nvl_chunked_send_tokens, num_max_nvl_chunked_recv_tokens, num_max_rdma_chunked_send_tokens,
            num_max_rdma_chunked_recv_tokens: Integers that have no effect.
    """

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        check_ints(**vars(self))

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Returns a `num_nvl_bytes` that lets normal mode move any number of tokens at full speed.

        A smaller buffer works more slowly, down to room for one row from each rank.

        Args:
            hidden_bytes: The size in bytes of the widest row to dispatch or combine, which is `2 * hidden` in BF16.
            num_ranks: The size of the group.
        """
        return normal_bytes(hidden_bytes, num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Returns 0 for any two integers: normal mode needs no `num_rdma_bytes`.

        Rows that cross between hosts are staged in memory from PyTorch's allocator, for the length of a call.
        """
        check_ints(hidden_bytes=hidden_bytes, num_ranks=num_ranks)
        return 0
