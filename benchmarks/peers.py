"""The peers for inference alone. Both take the weights as constants, which tracecomp does not."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def frozen(module: Any, args: tuple[Tensor, ...]) -> Callable[..., Any]:
    return torch.compile(module, options={"freezing": True})


def onnx_runtime(module: Any, args: tuple[Tensor, ...]) -> Callable[..., Any]:
    import onnxruntime

    names, exported = [f"input{place}" for place in range(len(args))], io.BytesIO()
    torch.onnx.export(module, args, exported, input_names=names, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Others take turns on these cores.
    session = onnxruntime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> list[Tensor]:
        results = session.run(None, {name: tensor.numpy() for name, tensor in zip(names, tensors)})
        return [torch.from_numpy(result) for result in results]

    return run


INFERENCE_PEERS = {"frozen": frozen, "onnxruntime": onnx_runtime}
