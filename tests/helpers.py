"""Tiny models, data and training runs."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from hf_specprec import SpecPrecTrainingArguments, create_optimizer
from hf_specprec.ops import step_control
from hf_specprec.optim import lr_scaling
from hf_specprec.targets import vocabulary

ROOT = Path(__file__).parent.parent
PRESETS = ["full", "targeted", "lean", "reference"]
LR, WEIGHT_DECAY = 3e-3, 0.1


def create_llama(seed=0, **overrides):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 36, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes | {"num_attention_heads": 4, "num_key_value_heads": 2} | overrides))


def create_probe():
    """Only the head trains. At this width it would get a learning-rate multiplier beside hidden matrices."""
    model = create_llama(hidden_size=64, num_hidden_layers=1)
    model.model.requires_grad_(False)
    return model


def create_hidden_layers(count, input_size, output_size, **keywords):
    """Parallel layers, and a frozen head that takes their output, so that none of them counts as a head itself."""
    layers = [nn.Linear(input_size, output_size, **keywords) for _ in range(count)]
    return nn.ModuleList([*layers, nn.Linear(output_size, 1).requires_grad_(False)])


@contextmanager
def disable_step_control():
    """Every multiplier keeps its first value, and the damping does not depend on the gradient's rank."""
    with mock.patch.object(step_control, "CONTROL_RATE", 0.0), mock.patch.object(lr_scaling, "_FULL_GRADIENT_RANK", 1):
        yield


def precondition_tiny_heads():
    """A context in which the tests' vocabularies count as large, and `create_llama`'s is split into two matrices."""
    return mock.patch.multiple(vocabulary, _MIN_VOCABULARY_SIZE=16, _MAX_MATRIX_NUMEL=400)


def create_tokenizer():
    """A tokenizer for `create_llama`, whose vocabulary is w0 to w39."""
    word_tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(40)}, unk_token="w0"))
    word_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=word_tokenizer, eos_token="w2", pad_token="w2")


def create_sequences(count=96):
    """Arithmetic sequences modulo 40, which a tiny model can learn."""
    generator = torch.Generator().manual_seed(1)
    starts, strides = (
        torch.randint(40, (count, 1), generator=generator),
        torch.randint(1, 3, (count, 1), generator=generator),
    )
    return [{"input_ids": row, "labels": row} for row in (starts + strides * torch.arange(12)) % 40]


def create_arguments(output_directory, cls=SpecPrecTrainingArguments, **overrides):
    defaults = {
        "max_steps": 12,
        "learning_rate": LR,
        "weight_decay": WEIGHT_DECAY,
        "per_device_train_batch_size": 8,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return cls(output_dir=str(output_directory), **defaults | overrides)


def run_trainer(trainer_class, model, args, checkpoint=None, **kwargs):
    trainer = trainer_class(model=model, args=args, train_dataset=create_sequences(), **kwargs)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return trainer


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()])


def are_weights_close(weights, expected, relative_tolerance=0.05):
    """Rounding can move a pair across the rotation threshold, so the tolerance is relative to the displacement."""
    return (weights - expected).norm() < relative_tolerance * (expected - flatten_parameters(create_llama())).norm()


def flatten_state(states):
    return {f"{index}.{key}": tensor for index, state in enumerate(states.values()) for key, tensor in state.items()}


def copy_state(optimizer):
    """An unsharded copy of every tensor in the optimizer's state dict."""
    return {
        key: gather_tensor(tensor).clone() for key, tensor in flatten_state(optimizer.state_dict()["state"]).items()
    }


def copy_state_after_skip(optimizer):
    """The state expected after a skipped step, which only increments `step` for parameters with hidden matrices."""
    state = copy_state(optimizer)
    for position, param_index in enumerate(optimizer.state_dict()["state"]):
        if optimizer.param_specs[param_index].matrix_specs:
            state[f"{position}.step"] += 1
    return state


def gather_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def are_states_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


class SingleMatrixHarness:
    """One weight matrix, driven by gradients that the test supplies. Without a preset it has Oja, as q and k do."""

    def __init__(self, rows, columns, device="cpu", lr=1.0, **options):
        options = options if "preset" in options else {"oja_targets": "all"} | options
        self.layer = nn.Linear(columns, rows, bias=False, device=device)
        self.optimizer = create_optimizer(self.layer, options, lr=lr)
        self.lr = lr

    def compute_update(self, gradient):
        """The tensor that the step subtracts from the weight, divided by `lr`."""
        nn.init.zeros_(self.layer.weight)
        self.layer.weight.grad = None if gradient is None else gradient.to(self.layer.weight, copy=True)
        self.optimizer.step()
        return -self.layer.weight.detach().cpu() / self.lr

    def get_state(self, key):
        return self.optimizer.state[self.layer.weight][key]


def generate_gradients(rows, columns, count, seed=0):
    """Noise that is correlated along both sides, as real gradients are."""
    generator = torch.Generator().manual_seed(seed)
    left, right = (torch.randn(n, n, generator=generator) / torch.arange(1, n + 1) for n in (rows, columns))
    return [left @ torch.randn(rows, columns, generator=generator) @ right.T for _ in range(count)]


def compute_rms(tensor):
    return tensor.double().square().mean().sqrt().item()


def compute_cosine(first, second):
    return torch.cosine_similarity(first.flatten().double(), second.flatten().double(), dim=0, eps=1e-300).item()


def run_python(*command, check=True, cwd=ROOT, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, command)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    return result


def enable_fsdp2_on_cpu():
    """Accelerate offers FSDP only on accelerators; the code behind that check also runs on a CPU."""
    original_init = AcceleratorState.__init__

    def initialize_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        original_init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if isinstance(fsdp_plugin, FullyShardedDataParallelPlugin):
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = initialize_with_fsdp


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launch_distributed(*command, config="ddp.yaml", processes=2, **environment):
    """Real processes under `accelerate launch`, over gloo on loopback."""
    options = f"--num_processes {processes} --mixed_precision no --main_process_ip 127.0.0.1"
    options += f" --main_process_port {find_free_port()}"
    launcher = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "recipes" / "accelerate" / config]
    return run_python(
        *launcher, *options.split(), *command, GLOO_SOCKET_IFNAME="lo", PYTHONPATH=str(ROOT / "tests"), **environment
    )
