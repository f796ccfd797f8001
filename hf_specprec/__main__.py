"""`python -m hf_specprec run | compare | report | convert`."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path

from .cli import compare, convert, report, run
from .config import SpecPrecConfig
from .report.runs import load_run

_LAUNCHER_USAGE = "[-h] [options] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"


def _parse_learning_rates(text: str) -> list[float]:
    try:
        return sorted({float(item) for item in text.split(",")})
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers separated by commas; got {text!r}") from None


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="hf_specprec")
    commands = parser.add_subparsers(required=True, dest="command")

    def add_launcher_command(name: str, help_text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=help_text, usage=f"%(prog)s {_LAUNCHER_USAGE}", allow_abbrev=False)
        command.add_argument("--optim_args", help="SpecPrec's options, such as preset=lean")
        command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, as for python -m")
        command.add_argument("program", nargs=argparse.REMAINDER, help="a script or a command, and its own arguments")
        return command

    command = add_launcher_command("run", "run an unmodified program with optim=specprec available")
    command.add_argument("--optim", choices=["specprec"], help="for a program that has no such flag of its own")
    command = add_launcher_command("compare", "run a program's job with a baseline optimizer and with SpecPrec")
    command.add_argument("--steps", type=int, default=100, help="the length of each trial (default: 100)")
    command.add_argument(
        "--baseline", default="adamw", metavar="NAME", help="muon or any value of Trainer's optim (default: adamw)"
    )
    command.add_argument(
        "--learning-rates",
        type=_parse_learning_rates,
        default=[],
        metavar="LR,LR,...",
        help="run both optimizers at each of these, and compare the best of each (default: the program's)",
    )
    command.add_argument("--seeds", type=int, default=1, metavar="COUNT", help="runs of each trial (default: 1)")
    command.add_argument("--metric", help="a logged metric (default: metric_for_best_model, else reward, else loss)")
    command.add_argument("--direction", choices=["min", "max"], help="whether to minimize or maximize the metric")
    command.add_argument("--eval-batches", type=int, metavar="COUNT", help="batches to sample from each evaluation set")
    command.add_argument("--output", type=Path, default=Path("specprec_compare"), help="the results' parent directory")
    command = commands.add_parser("report", help="write an HTML page about training runs")
    command.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="an output_dir, a checkpoint, or a trainer_state.json"
    )
    command.add_argument("--output", type=Path, default=Path("specprec_report.html"))
    convert.add_command(commands)

    options = parser.parse_args(arguments)
    try:
        if options.command == "convert":
            return convert.run_command(options)
        if options.command == "report":
            return print(report.write_report({str(path): load_run(path) for path in options.runs}, options.output))
        SpecPrecConfig().with_optim_args(options.optim_args)
        program = run.build_command(options.module, options.program)
        if options.command == "compare":
            settings = {field.name: getattr(options, field.name) for field in fields(compare.CompareOptions)}
            return compare.compare_optimizers(program, compare.CompareOptions(**settings))
        use_specprec = options.optim or options.optim_args
        run.exec_program(program, run.LaunchOptions("specprec" if use_specprec else None, options.optim_args))
    except (OSError, ValueError) as error:
        sys.exit(f"hf_specprec {options.command}: {error}")


if __name__ == "__main__":
    main()
