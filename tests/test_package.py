import shutil
import subprocess
import sys

from helpers import ROOT, run_python

TRAINING_SCRIPT = """
import sys
sys.modules.update(datasets=None, evaluate=None, deepspeed=None, triton=None)

class DisableDistributed:
    # torch.distributed.is_available() tests for the C extension's entry point, which creates all the bindings.
    def find_spec(self, name, path, target=None):
        if name == "torch.distributed":
            for entry_point in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                vars(sys.modules["torch._C"]).pop(entry_point, None)

sys.meta_path.insert(0, DisableDistributed())
import hf_specprec, torch, transformers
assert not torch.distributed.is_available() and not hasattr(torch.distributed, "is_initialized")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer, inputs, losses = hf_specprec.create_optimizer(model, lr=0.01), torch.randn(32, 64), []
for _ in range(30):
    optimizer.zero_grad()
    losses.append((model(inputs) - inputs[:, :1]).square().mean())
    losses[-1].backward()
    optimizer.step()
assert losses[-1] < losses[0] / 2

def train_model(checkpoint=None):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(40, (32, 8))]
    arguments = transformers.TrainingArguments("run", optim="specprec", max_steps=4, save_steps=2, use_cpu=True)
    transformers.Trainer(model, arguments, train_dataset=dataset).train(checkpoint)
    return torch.nn.utils.parameters_to_vector(model.parameters())

assert torch.equal(train_model(), train_model("run/checkpoint-2"))
print(hf_specprec.__file__)
"""


def test_a_wheel_trains_with_no_datasets_no_compiler_no_home_and_no_torch_distributed(tmp_path):
    source_directory = tmp_path / "source"
    shutil.copytree(
        ROOT / "hf_specprec", source_directory / "hf_specprec", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source_directory)
    pip_arguments = [
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        source_directory,
    ]
    subprocess.run([sys.executable, "-m", "pip", *pip_arguments], check=True)
    output = run_python(
        "-c", TRAINING_SCRIPT, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"), PATH="", HOME="/dev/null"
    ).stdout
    assert str(tmp_path / "site") in output and (tmp_path / "site/bin/hf_specprec").exists()
