"""Differentiable torch functions over dpt's operators. Tensors are shared with Warp, not copied."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError("dpt.torch needs the extra 'torch': install dpt-xray[torch]")

__all__: list[str] = []
