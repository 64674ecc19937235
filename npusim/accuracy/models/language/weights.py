"""Loads a model through `transformers`, and finds each family's parts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npusim.accuracy.inject.kernels import Operands
from npusim.accuracy.inject.packed import PackedLinear, has_onednn
from npusim.accuracy.inject.products import Dense
from npusim.accuracy.models.pretrained import load_model, load_tokenizer
from npusim.base.errors import InputError
from npusim.hardware.formats import FORMATS, Formats
from npusim.networks.language.decoder import Decoder
from npusim.networks.language.shape import Shape
from npusim.networks.model import Model

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
Function = Callable[[Tensor], Tensor]

_SERIAL_ELEMENTS = 16_384  # PyTorch splits anything larger between threads
_UNROLLED_ELEMENTS = 64


class Paths(NamedTuple):
    """Where `transformers` keeps a family's modules."""

    body: str
    blocks: str
    final_norm: str
    positions: str
    norms: tuple[str, str]
    attention: str
    activation: str
    linears: dict[str, str]


def _attention(module: str, output: str) -> dict[str, str]:
    return {role: f"{module}.{role}_proj" for role in "qkv"} | {"o": f"{module}.{output}"}


_LLAMA = Paths(
    *("model", "layers", "norm", "", ("input_layernorm", "post_attention_layernorm")),
    *("self_attn", "mlp.act_fn"),
    _attention("self_attn", "o_proj") | {r: f"mlp.{r}_proj" for r in ("gate", "up", "down")},
)
PATHS = {
    "gpt2": Paths(
        *("transformer", "h", "ln_f", "wpe", ("ln_1", "ln_2"), "attn", "mlp.act"),
        dict.fromkeys("qkv", "attn.c_attn")
        | {"o": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"},
    ),
    "gptj": Paths(
        *("transformer", "h", "ln_f", "", ("ln_1", "ln_1"), "attn", "mlp.act"),
        _attention("attn", "out_proj") | {"up": "mlp.fc_in", "down": "mlp.fc_out"},
    ),
    "opt": Paths(
        *("model.decoder", "layers", "final_layer_norm", "embed_positions"),
        *(("self_attn_layer_norm", "final_layer_norm"), "self_attn", "activation_fn"),
        _attention("self_attn", "out_proj") | {"up": "fc1", "down": "fc2"},
    ),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "mixtral": _LLAMA._replace(
        activation="mlp.experts.act_fn",
        linears=_attention("self_attn", "o_proj") | {"router": "mlp.gate"},
    ),
}


class Projection:
    """A linear layer that sums in fp32 and rounds once, to the format of its input."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        has_bf16 = has_onednn() and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        self._dtype = weight.dtype if weight.dtype == torch.bfloat16 and has_bf16 else torch.float32
        wide_bias = None if bias is None else bias.to(self._dtype)
        self._linear = PackedLinear(weight.to(self._dtype), wide_bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._linear(inputs.to(self._dtype)).to(inputs.dtype)

    @cached_property
    def widened(self) -> Tensor:
        return self.weight.float().contiguous()

    def product(self, inputs: Tensor) -> Dense:
        bias = None if self.bias is None else self.bias.float()
        return _Narrow(inputs.float()[None], self.weight, bias, self)


@dataclass(frozen=True, eq=False)
class _Narrow(Dense):
    """Widens its weights to fp32 only if they are read, which a single flip never does."""

    projection: Any = None

    def compute(self) -> Tensor:
        return Dense(self.inputs, self.projection.widened, self.bias).compute()

    @cached_property
    def operands(self) -> Operands:
        return Dense(self.inputs, self.projection.widened, self.bias).operands


def _alike_everywhere(activation: Function, values: Tensor) -> Tensor:
    """PyTorch's scalar code takes the end of each thread's share, and rounds its own way."""
    flat = values.flatten()
    if short := -len(flat) % _UNROLLED_ELEMENTS:
        flat = torch.nn.functional.pad(flat, (0, short))
    parts = [activation(part) for part in flat.split(_SERIAL_ELEMENTS)]
    return torch.cat(parts)[: values.numel()].view(values.shape)


@dataclass
class BlockWeights:
    norms: tuple[Function, Function]
    linears: dict[str, Projection]
    experts: list[dict[str, Projection]]
    activation: Function
    scaling: float


def check_runnable(model: Model, formats: Formats) -> Decoder:
    if not isinstance(model, Decoder) or model.weights is None:
        raise InputError(
            f"{model.name} has only shapes, and so no accuracy: name a hub model, or a folder "
            "with safetensors weights",
            key=("accuracy",),
        )
    if model.shape.quantization:
        raise InputError("a campaign takes an unquantized checkpoint", key=("accuracy",))
    if formats.activations not in DTYPES or formats.accumulator != "fp32":
        raise InputError(
            "a language model's campaign needs fp16, bf16 or fp32 activations and an fp32 "
            f"accumulator, not {formats.activations} and {formats.accumulator}",
            key=("formats",),
        )
    weights = FORMATS[formats.weights]
    if weights.is_float and weights.mantissa_bits > FORMATS[formats.activations].mantissa_bits:
        raise InputError(
            f"a language model's campaign can't keep {formats.weights} weights beside narrower "
            f"{formats.activations} activations",
            key=("formats",),
        )
    return model


def load_pretrained(
    source: str, activations: str, auto: str = "AutoModelForCausalLM"
) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    import transformers

    model = load_model(getattr(transformers, auto), source, dtype=DTYPES[activations])
    return model.eval().requires_grad_(False), load_tokenizer(source)


class Parts:
    """A model's layers by role. `stored` and `table` give weights as the NPU holds them."""

    def __init__(self, model: Any, shape: Shape, stored: Function, table: Function) -> None:
        self._shape, self._stored, self._paths = shape, stored, PATHS[shape.family]
        body = model.get_submodule(self._paths.body)
        self.embedding = table(model.get_input_embeddings().weight)
        self.positions = None
        if shape.position_rows:
            rows = body.get_submodule(self._paths.positions).weight
            self.positions = table(rows)[-shape.positions :]
        self.rotary: Any = getattr(body, "rotary_emb", None)
        self.norms_first = getattr(model.config, "do_layer_norm_before", True)
        self.blocks = [self._block(each) for each in body.get_submodule(self._paths.blocks)]
        self.final_norm = getattr(body, self._paths.final_norm) or torch.nn.Identity()
        self.outer = {"head": self._projection(model.lm_head, "head")}
        if shape.embedding != shape.hidden:
            for role in ("project_in", "project_out"):
                self.outer[role] = self._projection(getattr(body, role), role)

    def _projection(self, module: Any, role: str) -> Projection:
        weight, bias = module.weight, getattr(module, "bias", None)
        if type(module).__name__ == "Conv1D":  # GPT-2's: transposed, with Q, K and V in one
            weight = self._stored(weight.T)  # whole, since NVFP4 has a scale for each tensor
            if role in ("q", "k", "v"):
                weight, bias = (each.chunk(3)["qkv".index(role)] for each in (weight, module.bias))
            return Projection(weight, bias)
        return Projection(self._stored(weight), bias)

    def _block(self, block: Any) -> BlockWeights:
        paths, part = self._paths, block.get_submodule
        experts = []
        if self._shape.experts:
            fused = block.mlp.experts
            for gate_and_up, down in zip(fused.gate_up_proj, fused.down_proj, strict=True):
                stored = *self._stored(gate_and_up).chunk(2), self._stored(down)
                weights = zip(("gate", "up", "down"), stored, strict=True)
                experts.append({role: Projection(each, None) for role, each in weights})
        return BlockWeights(
            norms=(part(paths.norms[0]), part(paths.norms[1])),
            linears={
                role: self._projection(part(path), role) for role, path in paths.linears.items()
            },
            experts=experts,
            activation=partial(_alike_everywhere, part(paths.activation).forward),
            scaling=getattr(part(paths.attention), "scaling", self._shape.head_size**-0.5),
        )
