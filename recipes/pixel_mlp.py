"""An MLP on raw pixels. This file is saved beside the weights, so that the auto classes can load them."""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput


class PixelMLPConfig(PreTrainedConfig):
    model_type = "pixel_mlp"

    def __init__(self, pixels: int = 3 * 32 * 32, hidden_size: int = 512, num_hidden_layers: int = 3, **kwargs):
        self.pixels, self.hidden_size, self.num_hidden_layers = pixels, hidden_size, num_hidden_layers
        super().__init__(**kwargs)


class PixelMLP(PreTrainedModel):
    config_class = PixelMLPConfig
    main_input_name = "pixel_values"

    def __init__(self, config: PixelMLPConfig):
        super().__init__(config)
        width = config.hidden_size
        input_sizes = [config.pixels] + [width] * (config.num_hidden_layers - 1)
        layers = [nn.Sequential(nn.Linear(size, width), nn.LayerNorm(width), nn.GELU()) for size in input_sizes]
        self.layers = nn.Sequential(*layers)
        self.classifier = nn.Linear(width, config.num_labels)
        self.post_init()

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor | None = None) -> ImageClassifierOutput:
        logits = self.classifier(self.layers(pixel_values.flatten(1)))
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return ImageClassifierOutput(loss=loss, logits=logits)


PixelMLPConfig.register_for_auto_class()
PixelMLP.register_for_auto_class("AutoModelForImageClassification")
