"""Turns one call into a prologue, a trace and an epilogue, by rehearsing it on stand-ins."""

from tracecomp.tracer.errors import Raised, Untraceable
from tracecomp.tracer.rehearsal import Recording, is_recording, record

__all__ = ["Raised", "Recording", "Untraceable", "is_recording", "record"]
