"""How the time and private memory of preparing data grow with ten times the rows. Needs Linux."""

import argparse
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from inputs import DATA_HELP, ENCODER, IMDB, fetch, read_rows, write_rows
from processes import KIB, call
from tables import markdown

COPIES = 10
MOST_TIME, MOST_MEMORY = 12, 1.5


def prepare_table(table: str, model: str, is_first: bool) -> dict[str, Any]:
    """Runs in a process of its own."""
    from jaxtrain.config.load import load_config
    from jaxtrain.data.prepare import prepare
    from jaxtrain.loading.find import find_source

    section = {"name": "lstm"} if model == "lstm" else {"pretrained": model}
    data = {"train": table, "max_length": 500 if model == "lstm" else 512}
    config = load_config({"output": "unused", "model": section, "data": data})
    source = find_source(config, None)
    needs = source.needs()
    if is_first and needs.tokenizer:  # A fixed cost on both sides would flatter the ratio.
        needs.tokenizer()
    began = time.monotonic()
    rows = len(prepare(config, source.task, needs).train)
    return {"rows": rows, "seconds": time.monotonic() - began}


def measure(table: str, model: str, folder: Path, *, is_first: bool) -> dict[str, Any]:
    readings = [0]

    def read_private_memory(process: int) -> None:
        with suppress(OSError):  # Mapped files are left out: the system can drop those pages.
            status = Path(f"/proc/{process}/status").read_text()
            readings.extend(int(size) * KIB for size in re.findall(r"RssAnon:\s*(\d+)", status))

    arguments = table, model, is_first
    result = call("preparation:prepare_table", folder, *arguments, watch=read_private_memory)
    return result | {"bytes": max(readings)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help=DATA_HELP)
    parser.add_argument("--model", default=ENCODER, help="a pretrained model, or lstm")
    parser.add_argument("--rows", type=int, help="use only this many reviews")
    options = parser.parse_args()
    if options.model != "lstm":
        fetch(options.model)
    os.environ["HF_HUB_OFFLINE"] = "1"
    reviews = read_rows(options.data / IMDB)[: options.rows]

    results = {}
    with TemporaryDirectory(prefix="jaxtrain-benchmark-") as scratch:
        # The short run goes before and after the long one, as a machine's speed drifts.
        for name, copies in (("Once, before", 1), ("Ten times", COPIES), ("Once, after", 1)):
            folder = Path(scratch, name)
            rows = ([f"Copy {n}. {text}", label] for n in range(copies) for text, label in reviews)
            table = write_rows(folder.with_suffix(".csv"), rows)
            results[name] = measure(table, options.model, folder, is_first=True)
            if copies > 1:
                results["Second start"] = measure(table, options.model, folder, is_first=False)

    lines = [
        [name, f"{r['rows']:,}", f"{r['seconds']:.2f}", f"{r['bytes'] / 1e6:,.0f}"]
        for name, r in results.items()
    ]
    print(f"### Preparing IMDb for {options.model}\n")
    print(markdown([["Training set", "Rows", "Seconds", "Peak private memory, MB"], *lines]))
    once = [results["Once, before"], results["Once, after"]]
    slower, larger = (
        results["Ten times"][key] / fmean(run[key] for run in once) for key in ("seconds", "bytes")
    )
    print(
        f"\nTen times the rows take {slower:.1f}x the time (target: at most {MOST_TIME}x) "
        f"and {larger:.2f}x the memory (target: at most {MOST_MEMORY}x)."
    )


if __name__ == "__main__":
    main()
