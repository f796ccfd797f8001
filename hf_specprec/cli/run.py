"""Launch a program with SpecPrec registered in it and in all of its Python subprocesses."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

_ENVIRONMENT_VARIABLE = "HF_SPECPREC_LAUNCH_OPTIONS"


class LaunchOptions(NamedTuple):
    """Overrides for the program's TrainingArguments."""

    optim: str | None = None
    """A Trainer optimizer's name, muon, adamw for the program's own variant, or None to keep the program's value."""
    optim_args: str | None = None
    steps: int = 0
    output_directory: str | None = None
    """If set, the run is a trial of `steps` steps that writes only to this directory."""
    learning_rate: float | None = None
    seed_offset: int = 0
    metric: str | None = None
    eval_batches: int | None = None

    @classmethod
    def from_environment(cls) -> "LaunchOptions":
        return cls(*json.loads(os.environ.get(_ENVIRONMENT_VARIABLE, "[]")))

    def build_environment(self) -> dict[str, str]:
        paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            _ENVIRONMENT_VARIABLE: json.dumps(self),
            # For `sitecustomize`, which cannot import this module without importing torch.
            "HF_SPECPREC_TRIAL_SEED": str(self.seed_offset) if self.output_directory else "",
        }


def build_command(module: list[str] | None, program: list[str]) -> list[str]:
    if module:
        return [sys.executable, "-m", *module, *program]
    if not program:
        raise ValueError("name a script, a command or `-m module` to run.")
    if Path(program[0]).is_file() and program[0].endswith(".py"):
        return [sys.executable, *program]
    if command := shutil.which(program[0]):
        return [command, *program[1:]]
    raise FileNotFoundError(f"{program[0]} is neither a Python script nor a command.")


def exec_program(command: list[str], options: LaunchOptions) -> NoReturn:
    """Replace this process. In a new interpreter the program can still set HF_HOME and control its import order."""
    if os.name == "nt":
        # On Windows, exec returns to the shell while the program is still running.
        sys.exit(subprocess.call(command, env=options.build_environment()))
    os.execve(command[0], command, options.build_environment())
