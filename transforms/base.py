"""The base class of users' passes."""

from collections.abc import Collection
from typing import Any

from tracecomp.ir import Trace


class Transform:
    """Override either method, or both. The verifier checks whatever they return."""

    runs_user_code = True
    targets: Collection[Any] = ()  # what it looks for, to be named if it finds nothing
    whole_calls: Collection[Any] = ()  # module classes and functions, each call of which is one bound symbol

    @property
    def name(self) -> str:
        return type(self).__name__

    def transform_trace(self, trace: Trace) -> Trace:
        """Rewrites the calls that the user wrote, before autodiff: gradients follow the new trace."""
        return trace

    def transform_after_autodiff(self, trace: Trace) -> Trace:
        """Rewrites primitives and library calls before executors claim them.

        It is called for each forward and each backward, which `trace.function` tells apart.
        """
        return trace
