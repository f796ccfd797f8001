"""Each parameter's location in the model, ignoring wrappers and parametrizations of its layer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn
from transformers import PreTrainedModel

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

# Path segments that PEFT, torch.compile, activation checkpointing and parametrizations insert into parameter names.
_WRAPPER_SEGMENTS = re.compile(
    r"\.(_orig_mod|base_model\.model|base_layer|original_module|_(checkpoint|fsdp)_wrapped_module)(?=\.)"
    r"|^\.module(?=\.)|\.((lora|hada|lokr)_\w+|modules_to_save)\.[^.]+|\.parametrizations(?=\.)|\.original\d*$"
)
_LOW_RANK_FACTOR = re.compile(r"\.(lora|hada|lokr)_")
_LEGACY_PARAMETRIZATION_SUFFIX = re.compile(r"(?<=weight)_(v|g|orig)$")


@dataclass(frozen=True)
class ParameterInfo:
    name: str
    parameter: nn.Parameter
    modules: tuple[nn.Module, ...]
    """The modules from the root model to the layer that owns the parameter."""

    @cached_property
    def shape(self) -> torch.Size:
        """The unpartitioned shape. ZeRO 3 replaces a partitioned parameter's data with an empty tensor."""
        return torch.Size(getattr(self.parameter, "ds_shape", self.parameter.shape))

    @property
    def module(self) -> nn.Module:
        return self.modules[-1]

    @property
    def module_names(self) -> list[str]:
        """The name of each of `modules` within its parent."""
        return ["", *self.name.split(".")][: len(self.modules)]

    @cached_property
    def local_name(self) -> str:
        """The parameter's name within its layer, as it was before any parametrization."""
        segments = self.name.split(".")[len(self.modules) - 1 :]
        return _LEGACY_PARAMETRIZATION_SUFFIX.sub("", segments[len(segments) > 1])

    @cached_property
    def layer_path(self) -> str:
        """The layer's name in the unwrapped model: `...q_proj` for `...q_proj.lora_A.default.weight`."""
        return self.get_layer_path_from(self.modules[0])

    def get_layer_path_from(self, module: nn.Module) -> str:
        name = ".".join(self.name.split(".")[self.modules.index(module) : self._adapter_depth])
        return _LEGACY_PARAMETRIZATION_SUFFIX.sub("", _WRAPPER_SEGMENTS.sub("", f".{name}"))[1:].removesuffix(".weight")

    @property
    def layer_name(self) -> str:
        return self.layer_path.rpartition(".")[2]

    @cached_property
    def _adapter_depth(self) -> int | None:
        """The index in `modules` of the PEFT layer whose adapter has this parameter."""
        segments = self.name.split(".")
        for depth, module in enumerate(self.modules):
            if segments[depth] in getattr(module, "adapter_layer_names", ()) and "base_layer" in module._modules:
                return depth
        return None

    @property
    def adapter_key(self) -> str | None:
        """The attribute of a PEFT layer that holds the parameter, such as `lora_A` or `hra_u`."""
        return None if self._adapter_depth is None else self.name.split(".")[self._adapter_depth]

    @property
    def adapted_layer(self) -> nn.Module | None:
        return None if self._adapter_depth is None else self.modules[self._adapter_depth].get_submodule("base_layer")

    @property
    def is_low_rank_factor(self) -> bool:
        """Whether it belongs to LoRA, LoHa or LoKr, in PEFT or in another library."""
        return bool(_LOW_RANK_FACTOR.search(f".{self.name}"))

    @property
    def is_adapter(self) -> bool:
        return self.adapter_key is not None or self.is_low_rank_factor

    @property
    def adapter_factor_count(self) -> int:
        """See `MatrixSpec.adapter_factor_count`. AdaLoRA's third factor is its singular values."""
        if not self.is_adapter:
            return 1
        return 2 if ".lora_" in f".{self.name}" and not hasattr(self.modules[-2], "lora_E") else 3

    @property
    def is_magnitude(self) -> bool:
        """Whether it only scales a matrix, as weight_norm's g, DoRA's vector and AdaLoRA's singular values do."""
        if re.search(r"weight_g$|\.lora_(E|magnitude_vector)\.", self.name):
            return True
        if not re.search(r"parametrizations\.\w+\.original\d+$", self.name):
            return False
        originals = self.module.get_submodule(f"parametrizations.{self.local_name}").parameters(recurse=False)
        return self.shape.numel() < max(getattr(original, "ds_numel", original.numel()) for original in originals)

    @property
    def attention_module(self) -> nn.Module | None:
        """The innermost attention module that contains the parameter."""
        for module_name, module in reversed(list(zip(self.module_names, self.modules, strict=True))):
            class_name = type(module).__name__
            if re.search("MLP|FeedForward", class_name, re.I):
                return None
            is_container = any(name != "parametrizations" for name, _ in module.named_children())
            if isinstance(module, PreTrainedModel):
                # A PreTrainedModel is never an attention module, regardless of its name.
                return None
            if "Attention" in class_name or (is_container and re.search("attn|attention", module_name)):
                return module
        return None


def iter_parameter_info(model: nn.Module) -> Iterator[ParameterInfo]:
    """Yield every parameter, including frozen ones. A tied parameter is yielded once per name."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for module_path, module in modules.items():
        segments = module_path.split(".") if module_path else []
        depth = len(segments) - 2 * (segments[-2:-1] == ["parametrizations"])
        ancestors = tuple(modules[".".join(segments[:end])] for end in range(depth + 1))
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield ParameterInfo(".".join([*segments, name]), parameter, ancestors)
