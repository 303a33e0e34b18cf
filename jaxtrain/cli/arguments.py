"""The commands and their flags."""

import argparse
from pathlib import Path


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxtrain",
        description="Train and fine-tune JAX models from one YAML file.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *shared: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if "config" in shared:
            added.add_argument("--config", required=True, metavar="FILE", help="the YAML config")
            added.add_argument(
                "--set",
                action="append",
                default=[],
                metavar="KEY=VALUE",
                help="override a dotted key with a YAML value; repeats",
            )
        if "reading" in shared:
            purpose = "how to read this file, such as data.separator=';'; repeats"
            added.add_argument(
                "--set", action="append", default=[], metavar="KEY=VALUE", help=purpose
            )
        if "run" in shared:
            added.add_argument("run", metavar="RUN", help="a run folder, or its mirror")
            added.add_argument("--factory", metavar="MODULE:FUNCTION", help="builds your own model")
        if "out" in shared:
            added.add_argument(
                "--out", required=True, type=Path, metavar="PATH", help="where to write"
            )
        if "json" in shared:
            added.add_argument("--json", action="store_true", help="print JSON")
        return added

    train = command("train", "Train, or continue the run in the config's output.", "config")
    train.add_argument("--restart", action="store_true", help="move the old run aside")

    evaluate = command("evaluate", "Score a saved model.", "run", "reading", "json")
    evaluate.add_argument(
        "--data", metavar="SOURCE", help="default: the run's test, else validation"
    )

    predict = command(
        "predict",
        "Write a row for each input, as .csv, .jsonl or .parquet.",
        "run",
        "reading",
        "out",
    )
    predict.add_argument("source", metavar="SOURCE", help="the inputs")
    predict.add_argument(
        "--keep", action="append", default=[], metavar="COLUMN", help="copy a column; repeats"
    )
    predict.add_argument(
        "--like", type=Path, metavar="SAMPLE", help="follow a Kaggle sample submission"
    )
    predict.add_argument("--features", action="store_true", help="add the vector before the head")

    generate = command("generate", "Write text with a causal language model.", "run")
    generate.add_argument("--prompt", required=True, metavar="TEXT")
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
    export.add_argument("--format", required=True, choices=["hf", "peft", "stablehlo"])

    plan = command(
        "plan", "Check config and data, and show how the run would fit.", "config", "json"
    )
    plan.add_argument(
        "--for", dest="target", metavar="DEVICE", help="v5e-1, v5e-8, v6e-1, t4, l4 or a100"
    )

    init = command("init", "Write a commented config that suits the data.", "out")
    init.add_argument("data", metavar="DATA", help="a file, folder or other source")
    init.add_argument("--target", metavar="COLUMN", help="the column to predict, or several as a,b")

    command("devices", "Show the devices that JAX finds.", "json")

    report = command("report", "Write an HTML page on a run, or on several side by side.", "out")
    report.add_argument("runs", nargs="+", metavar="RUN")
    return parser
