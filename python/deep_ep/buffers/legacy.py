from deep_ep.buffer import Buffer

__all__ = ["Buffer"]
