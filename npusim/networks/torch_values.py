"""Values for the meta tensors that a module's Python code looks at: masks, positions, lengths."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

_LARGEST_KEPT = 1 << 16


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class KnownValues:
    """Runs operators on the meta device, and beside that on the CPU where that is cheap."""

    def __init__(self) -> None:
        self._values = WeakIdKeyDictionary()

    def on_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        made = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        self.remember(made, tensor)
        return made

    def remember(self, made: torch.Tensor, given: torch.Tensor) -> None:
        is_small = given.numel() <= _LARGEST_KEPT and not given.is_meta
        if made.is_meta and is_small and not given.is_floating_point():
            self._values[made] = given.detach().to("cpu", copy=True)

    def run(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        on_meta = [each for each in inputs if each.is_meta]
        is_known = all(each in self._values for each in on_meta)
        if on_meta and not is_known and func._schema.is_mutable:
            self._forget(args[0])
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, NotImplementedError):
            if not (on_meta and is_known):
                raise
            result = self._run_on_cpu(func, args, kwargs)  # it needs values, such as `item`
            to_cpu = str(kwargs.get("device")) == "cpu"
            return result if to_cpu else tree_map_only(torch.Tensor, self.on_meta, result)
        made = tensors_in(result)
        if is_known and made and all(x.is_meta and x.numel() <= _LARGEST_KEPT for x in made):
            values = tensors_in(self._run_on_cpu(func, args, kwargs))
            self._values.update(zip(made, values, strict=True))
        return result

    def _run_on_cpu(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        moved = {**kwargs, "device": torch.device("cpu")} if "device" in kwargs else dict(kwargs)
        args, moved = tree_map_only(torch.Tensor, lambda x: self._values.get(x, x), (args, moved))
        return func(*args, **moved)

    def _forget(self, overwritten: Any) -> None:
        """Its value is no longer known, and nor is that of any view of it."""
        for tensor in tensors_in(overwritten):
            if tensor in self._values:
                storage = tensor.untyped_storage()
                for view in [x for x in self._values if x.untyped_storage() is storage]:
                    del self._values[view]
