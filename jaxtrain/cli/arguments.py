"""The commands and their flags."""

import argparse
from pathlib import Path
from typing import NoReturn

from jaxtrain.passwords import without_passwords


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_passwords(message))  # It quotes the arguments.


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="jaxtrain",
        description="Train and fine-tune JAX models from one YAML file.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *shared: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if "config" in shared:
            added.add_argument("--config", required=True, metavar="FILE", help="the YAML config")
            _repeated(added, "--set", "KEY=VALUE", "override a dotted key with a YAML value")
        if "using" in shared:
            added.add_argument("--task", help="for a pretrained model; default: its own")
            examples = "such as data.separator=';' or generation.max_new_tokens=300"
            _repeated(added, "--set", "KEY=VALUE", examples)
        if "run" in shared:
            others = "; or a hub name, a transformers folder or an adapter" * ("using" in shared)
            added.add_argument("run", metavar="RUN", help=f"a run folder, or its mirror{others}")
            added.add_argument("--factory", metavar="MODULE:FUNCTION", help="builds your own model")
        if "out" in shared:
            added.add_argument("--out", required=True, metavar="PATH", help="where to write")
        if "json" in shared:
            added.add_argument("--json", action="store_true", help="print JSON")
        return added

    train = command("train", "Train, or continue the run in the config's output.", "config")
    train.add_argument("--restart", action="store_true", help="move the old run aside")

    sweep = command("sweep", "Train each combination, and name the best.", "config", "json")
    sweep.add_argument(
        "--try",
        dest="tries",
        required=True,
        action="extend",
        nargs="+",
        metavar="KEY=[A,B]",
        help="a dotted key, and the values to try; repeats",
    )
    sweep.add_argument("--restart", action="store_true", help="move the old sweep aside")

    evaluate = command("evaluate", "Score a saved model.", "run", "using", "json")
    # With nargs="?", Python 3.11 would not find it after a flag.
    evaluate.add_argument("source", metavar="[SOURCE]", help="as --data").required = False
    evaluate.add_argument(
        "--data", metavar="SOURCE", help="default: the run's test, else validation, else train"
    )

    purpose = "Write a row for each input, as .csv, .jsonl or .parquet."
    predict = command("predict", purpose, "run", "using", "out")
    predict.add_argument("source", metavar="SOURCE", help="the inputs")
    _repeated(predict, "--keep", "COLUMN", "copy a column")
    predict.add_argument(
        "--like", type=Path, metavar="SAMPLE", help="follow a Kaggle sample submission"
    )
    _repeated(predict, "--with", "RUN", "average with this run's predictions", dest="others")
    predict.add_argument("--features", action="store_true", help="add the vector before the head")
    predict.add_argument("--system", metavar="TEXT", help="a system turn to put before each prompt")

    generate = command("generate", "Write text with a language or seq2seq model.", "run", "using")
    generate.add_argument("--prompt", required=True, metavar="TEXT")
    generate.add_argument("--system", metavar="TEXT", help="a system turn to put before it")
    generate.add_argument("--max-new-tokens", type=int, default=100, metavar="N")
    generate.add_argument(
        "--temperature", type=float, default=0.0, help="default: 0, which is greedy"
    )
    generate.add_argument(
        "--top-k", type=int, metavar="K", help="sample from the K likeliest tokens"
    )
    generate.add_argument(
        "--top-p", type=float, metavar="P", help="sample from the likeliest share P"
    )
    generate.add_argument("--seed", type=int, default=0)

    export = command("export", "Write the model for use elsewhere.", "run", "out")
    export.add_argument("--format", required=True, choices=["hf", "peft", "gguf", "stablehlo"])
    export.add_argument("--type", choices=["f16", "q8_0"], help="for gguf; default: f16")

    push = command("push", "Upload the model and a model card to the Hugging Face Hub.")
    push.add_argument("run", metavar="RUN", help="a run folder, or its mirror")
    push.add_argument("repository", metavar="OWNER/NAME")
    push.add_argument("--public", action="store_true", help="let anyone see it")

    plan = command(
        "plan", "Check config and data, and show how the run would fit.", "config", "json"
    )
    plan.add_argument(
        "--for",
        dest="target",
        metavar="DEVICE",
        help="v5e-1, v5e-8, v6e-1, t4, t4x2, l4, a100 or h100",
    )

    init = command("init", "Write a commented config that suits the data.", "out")
    init.add_argument("data", metavar="DATA", help="a file, folder or other source")
    init.add_argument("--target", metavar="COLUMN", help="the column to predict, or several as a,b")
    _repeated(
        init, "--set", "KEY=VALUE", "read the data with this setting, and write it into the config"
    )

    command("devices", "Show the devices that JAX finds.", "json")

    cache = command("cache", "Show what jaxtrain keeps on this disk.", "json")
    cache.add_argument("--clear", action="store_true", help="remove all that can be made again")

    report = command("report", "Write an HTML page on a run, or on several side by side.", "out")
    report.add_argument("runs", nargs="+", metavar="RUN")
    return parser


def _repeated(
    parser: argparse.ArgumentParser, flag: str, metavar: str, purpose: str, dest: str | None = None
) -> None:
    parser.add_argument(
        flag, action="append", default=[], dest=dest, metavar=metavar, help=f"{purpose}; repeats"
    )
