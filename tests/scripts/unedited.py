"""A training script that does not import hf_specprec."""

import os
import sys


def main():
    print(f"name={__name__} torch_imported={'torch' in sys.modules} marker={os.environ.get('SITE_MARKER')}")
    import torch
    from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    parser = HfArgumentParser(TrainingArguments)
    parser.set_defaults(use_cpu=True, max_steps=6, logging_steps=2, learning_rate=1e-3, disable_tqdm=True)
    (args,) = parser.parse_args_into_dataclasses()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=40, **sizes))
    dataset = [{"input_ids": row, "labels": row} for row in (torch.arange(40).view(-1, 1) + torch.arange(12)) % 40]
    try:
        Trainer(model, args, train_dataset=dataset, eval_dataset=dataset).train()
    finally:
        model.save_pretrained("final")


if __name__ == "__main__":
    main()
