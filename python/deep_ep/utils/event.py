"""Events that order the caller's stream after communication."""

from moego._runtime.exchange.events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
