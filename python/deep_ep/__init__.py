"""moego's replacement for DeepEP. Engines detect features by name, so only what works is defined."""

import torch

from deep_ep._domains import get_logical_domain_size, get_physical_domain_size
from deep_ep.buffer import Buffer
from deep_ep.buffers.elastic import ElasticBuffer, EPHandle
from deep_ep.config import Config
from deep_ep.hybrid_ep_buffer import HybridEPBuffer
from deep_ep.utils import EventHandle, EventOverlap
from moego.errors import MissingRanksError

__version__ = "2.1.0"  # of the DeepEP whose interface this follows

topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "MissingRanksError",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]
