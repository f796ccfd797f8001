"""Find the layers that produce a model's outputs.

No forward pass is available, so the data flow is inferred from the order of the layers and from their widths: a layer
feeds another only if its output width is the other's input width.
"""

import re
from dataclasses import dataclass
from itertools import takewhile

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .parameter_info import CONVOLUTIONS, ParameterInfo

_HEAD_NAME = re.compile(r"(\w+_)?(head|classifier|logits)|score|qa_outputs|embed_out")
# A layer inside one of several numbered blocks, as opposed to a numbered layer of a Sequential.
_INSIDE_BLOCK = re.compile(r"(^|\.)\d+\.\D")


@dataclass(frozen=True, eq=False)
class _Layer:
    info: ParameterInfo
    input_width: int
    output_width: int
    pretrained_model: PreTrainedModel | None
    """The outermost transformers model that contains the layer."""

    @property
    def path(self) -> str:
        return self.info.get_layer_path_from(self.pretrained_model or self.info.modules[0])

    @property
    def is_in_block(self) -> bool:
        return bool(_INSIDE_BLOCK.search(self.path))

    @property
    def is_in_attention(self) -> bool:
        return self.info.attention_module not in (None, self.info.modules[0])

    def feeds(self, layers: list["_Layer"]) -> bool:
        return any(layer.input_width == self.output_width for layer in layers if layer is not self)

    def is_fed_by(self, layers: list["_Layer"]) -> bool:
        return any(layer.feeds([self]) for layer in layers)


def find_head_paths(matrices: list[ParameterInfo]) -> set[str]:
    """Return the `layer_path` of each head among `matrices`, which are in the model's order."""
    layers = list({info.layer_path: _create_layer(info) for info in matrices if not info.is_adapter}.values())
    heads: list[_Layer] = []
    for model in dict.fromkeys(layer.pretrained_model for layer in layers):
        if model is not None:
            heads += _find_pretrained_heads(model, [layer for layer in layers if layer.pretrained_model is model])
    # PEFT's prompt encoder comes last, but produces the model's input.
    custom_layers = [each for each in layers if each.pretrained_model is None and "prompt_encoder." not in each.path]
    heads += _find_output_layers(custom_layers, layers)
    if custom_layers and not heads and len(layers) > 1:
        heads = _guess_output_layer(custom_layers, layers)
    return {head.info.layer_path for head in heads}


def _create_layer(info: ParameterInfo) -> _Layer:
    # A quantized weight does not have its layer's shape.
    if isinstance(module := info.module, nn.Linear):
        widths = module.in_features, module.out_features
    elif isinstance(module, CONVOLUTIONS):
        widths = module.in_channels, module.out_channels
    else:
        widths = (module.nx, module.nf) if isinstance(module, Conv1D) else (info.shape[-1], info.shape[-2])
    return _Layer(info, *widths, next((each for each in info.modules if isinstance(each, PreTrainedModel)), None))


def _find_pretrained_heads(model: PreTrainedModel, layers: list[_Layer]) -> list[_Layer]:
    output_embeddings = {each.get_output_embeddings() for each in model.modules() if isinstance(each, PreTrainedModel)}
    heads = [layer for layer in layers if not output_embeddings.isdisjoint(layer.info.modules)]
    if (base_model := model.base_model) is model:
        last_layers = list(takewhile(lambda layer: not layer.is_in_block, reversed(layers)))
        return heads + _find_output_layers(last_layers[::-1], layers)
    base_layers = [layer for layer in layers if base_model in layer.info.modules]
    task_layers = [layer for layer in layers if base_model not in layer.info.modules]
    heads += _find_output_layers(task_layers, layers)
    if task_layers and not heads:
        heads = _guess_output_layer(task_layers, layers)
    # Transformers builds many heads from two layers, such as DistilBERT's `pre_classifier` and `classifier`.
    return heads + [
        layer
        for layer, successor in zip(task_layers, task_layers[1:], strict=False)
        if successor in heads
        and layer.feeds([successor])
        and layer.is_fed_by(base_layers)
        and not layer.is_in_attention
        and not re.search(r"\.\d+(\.|$)", layer.path)
    ]


def _find_output_layers(candidates: list[_Layer], layers: list[_Layer]) -> list[_Layer]:
    """Return the `candidates` that are last, or named as heads, and whose output none of `layers` takes."""
    candidates = [layer for layer in candidates if not layer.is_in_attention]
    last_top_level_index = max((index for index, layer in enumerate(candidates) if not layer.is_in_block), default=0)
    heads = [
        layer
        for index, layer in enumerate(candidates)
        if any(map(_HEAD_NAME.fullmatch, layer.path.split(".")))
        and not layer.feeds(layers[layers.index(layer) :])
        and not (layer.is_in_block and index < last_top_level_index)
    ]
    if not candidates or len(layers) == 1 or (last := candidates[-1]).feeds(layers):
        return heads

    def is_parallel_to_last(layer: _Layer) -> bool:
        return (
            (type(layer.info.module), layer.is_in_block) == (type(last.info.module), last.is_in_block)
            and (layer.input_width == last.input_width or layer.output_width == last.output_width)
            and not layer.feeds(layers)
        )

    return heads + list(takewhile(is_parallel_to_last, reversed(candidates)))


def _guess_output_layer(candidates: list[_Layer], layers: list[_Layer]) -> list[_Layer]:
    """Some layer takes the last one's output width: the layers are out of order, or the widths coincide."""
    first, last = layers[0], candidates[-1]
    is_autoencoder = last.feeds([first]) and first.feeds(layers)
    unconsumed_layers = [
        layer
        for layer in candidates
        if isinstance(layer.info.module, nn.Linear)
        and not (layer.is_in_block or layer.is_in_attention or layer.feeds(layers))
        and layer.is_fed_by(layers)
    ]
    if unconsumed_layers and not is_autoencoder:
        return unconsumed_layers[-1:]
    projects_input = last.pretrained_model is not first.pretrained_model and not last.is_fed_by(layers)
    return [last] if last is layers[-1] and not projects_input else []
