"""Rows for torch's Python, its settings, and its C functions that are no operators."""

import functools
import sys

import torch

from tracecomp.ir import sizes
from tracecomp.torch_internals import catalogue
from tracecomp.tracer.knowledge import table
from tracecomp.tracer.knowledge.origins import Origin
from tracecomp.tracer.knowledge.table import Call, Code, Instances, Reads, Switches, c_functions, know
from tracecomp.tracer.modes import autocast_state, set_autocast_state

# Modules

_OURS = sys.modules[__name__.partition(".")[0]]
know(Origin.TORCH, torch)
know(Origin.OURS, _OURS)
know(Code.TRUSTED, _OURS)
know(Code.MUTED, sizes)
know(Instances.FIXED, _OURS, torch.backends)
know(Code.PLUMBING, torch.overrides, torch.nn.functional, torch.functional, torch.amp.autocast_mode)
know(Code.PLUMBING, torch.autograd, torch.utils.checkpoint, torch.compiler, torch.jit, torch.fx)
know(Code.TRUSTED, *table.present(torch.autograd, "grad_mode", "forward_ad", "function", "graph", "profiler"))
know(Code.PLUMBING, torch.nn.Module.__init__.__code__)  # It names every table of a module, but reads none.
know(Code.TRUSTED, torch.cuda.get_device_properties.__code__)  # Autocast asks. They never change.
for _level, _names in ((Code.PLUMBING, catalogue.PLUMBING), (Code.TRUSTED, catalogue.TRUSTED)):
    table.once_loaded(*_names)(functools.partial(know, _level))
table.once_loaded(*catalogue.OPERATOR_OBJECTS)(functools.partial(know, Instances.FIXED))

# Objects

know(Instances.HIDDEN, *catalogue.SCRIPT_OBJECTS)

# Functions

know(Call.SEEN, *c_functions(*catalogue.OPERATOR_HOLDERS, torch.Size, torch.dtype, torch.device))
know(Call.SEEN, *c_functions(torch.layout, torch.memory_format))
know(Call.SEEN, torch.Generator.get_state)  # A trace cannot use the result.
know(Call.DROPPED, *c_functions(*catalogue.PROFILER_MARKS), *catalogue.USAGE_LOGS)
know(Call.SEEN, *c_functions(*catalogue.SCOPED_GUARDS), *catalogue.HELPERS)
know(Call.LOOKS_FOR_MODES, torch.overrides.has_torch_function)

# Settings

for _get in catalogue.getters():
    know(Reads(_get), _get)
know(Reads(catalogue.float32_precisions), *catalogue.PRECISION_GETTERS)
know(Reads(catalogue.is_capturing), *table.present(torch.Stream, "is_capturing"))

AUTOCAST = Switches(autocast_state, set_autocast_state)
_AUTOCAST_CACHE = torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled
for _get, _put in (*catalogue.GRAD_SWITCHES, *catalogue.ATTENTION_SWITCHES, _AUTOCAST_CACHE):
    know(Switches(_get, _put), _put)
know(AUTOCAST, *catalogue.AUTOCAST_SETTERS)
know(Switches(torch.cuda.current_device, torch.cuda.set_device), *catalogue.DEVICE_EXCHANGERS)
