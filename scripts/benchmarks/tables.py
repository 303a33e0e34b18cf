"""A job's results as Markdown."""

from collections.abc import Sequence
from typing import Any

from jobs import Job, Peer


def markdown(rows: Sequence[Sequence[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def job_table(job: Job, results: dict[str, Any], peak_flops: float) -> str:
    ours, peers = results["jaxtrain"], {peer.name: peer for peer in job.peers}
    if job.ours == "command":
        speeds = ["Seconds"]
    else:
        speeds = [f"{job.unit.capitalize()}/s, median", "Range", "Over all", "Start-up, s"]
    rows, notes = [["Contestant", *speeds, "Peak memory, GB", "Our speed", "Target"]], []
    for name, result in results.items():
        if "skipped" in result:
            notes.append(f"{name} was skipped: {result['skipped']}.")
            continue
        label = f"{name} ({result['note']})" if "note" in result else name
        ratio = "" if result is ours else f"{ours['rate'] / result['rate']:.3f}x"
        memory = f"{result['peak_bytes'] / 1e9:.2f}"
        target = _verdict(ours, result, peers[name]) if name in peers else ""
        rows.append([label, *_speed_cells(job, ours, result), memory, ratio, target])
    if "logging" in ours:
        cost = f"{ours['logging']:.2%} of training time"
        notes.append(f"The CPU time of logging and system sampling is {cost} (target: 2%).")
    if "data_wait" in ours:
        notes.append(f"jaxtrain waits for data {ours['data_wait']:.2%} of its training time.")
    if "flops_per_example" in ours:
        flops = ours["flops_per_example"] * ours["rate"]
        notes.append(
            f"Its useful arithmetic is {flops / 1e9:,.1f} GFLOP/s, "
            f"{flops / peak_flops:.0%} of the peak."
        )
    return "\n\n".join(filter(None, [markdown(rows), " ".join(notes)]))


def _speed_cells(job: Job, ours: dict[str, Any], result: dict[str, Any]) -> list[str]:
    if job.ours == "command":
        return [f"{1 / result['rate']:.1f}"]

    def shown(examples: float) -> str:
        rate = examples * (ours["tokens_per_example"] if job.unit == "tokens" else 1)
        return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"

    spread = f"{shown(min(result['rates']))} to {shown(max(result['rates']))}"
    return [shown(result["rate"]), spread, shown(result["overall"]), f"{result['start_up']:.1f}"]


def _verdict(ours: dict[str, Any], theirs: dict[str, Any], peer: Peer) -> str:
    if peer.target is None:
        return "none"
    met = ours["rate"] >= peer.target * theirs["rate"]
    verdict = f"{peer.target}x: {'met' if met else 'missed'}"
    if peer.memory_target:
        share = ours["peak_bytes"] / theirs["peak_bytes"]
        outcome = "met" if share <= peer.memory_target else "missed"
        verdict += f"; our memory {share:.2f}x, target {peer.memory_target}x: {outcome}"
    return verdict
