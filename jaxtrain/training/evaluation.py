"""A run's passes in inference mode: scoring, generating, and whatever its task needs first."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.compiler import Compiler, Program
from jaxtrain.data.batches import Batches
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.predictions import write_scored
from jaxtrain.data.prompts import Prompt
from jaxtrain.data.splits import Subset
from jaxtrain.errors import JaxtrainError
from jaxtrain.hardware.planner import is_out_of_memory
from jaxtrain.inference.answerer import Answerer
from jaxtrain.inference.forward import Forward, MustStop, counted
from jaxtrain.models.pure_model import Shapes, Weights
from jaxtrain.run_dir.formats import Sample
from jaxtrain.run_dir.writer import RunWriter
from jaxtrain.tasks.metrics import Scores
from jaxtrain.tasks.task import Outputs, in_order
from jaxtrain.training.job import Job

logger = logging.getLogger(__name__)

FIRST_PASS = "first_pass.npz"
_MOST_PREDICTED = 2**21
"""Numbers in a file of validation predictions, which is then about 40 MB."""


class Scored(NamedTuple):
    scores: Scores
    collected: Any
    """What the task made of the outputs, to score them."""
    outputs: Any
    """All of them in order, if the split's predictions are kept."""


class Evaluator:
    def __init__(self, job: Job, compiler: Compiler, weights: Shapes, idle_bytes: int) -> None:
        self._job, self._stopwatch = job, compiler.stopwatch
        forward = partial(
            Forward, model=job.model, weights=weights, compiler=compiler, idle_bytes=idle_bytes
        )
        first = job.first_pass
        self._score = forward(job.task.outputs)
        self._first = first and (
            self._score
            if first.function == job.task.outputs
            else forward(first.function, name=first.name)
        )
        self._first_outputs: dict[str, np.ndarray] = {}
        self._saves_first = first and first.of_starting_weights
        self.answers = Answers(job, compiler, weights, idle_bytes)

        splits = job.data.splits()
        peers = [s for fold in job.data.folds for s in (fold if first else [fold.validation])]
        peers += [dataset for name, dataset in splits.items() if first or name != "train"]
        self._batches = partial(job.task.batches, compiler=compiler, peers=peers, is_foreseen=True)
        """All that is scored shares one shape, and so one program."""

    def passes(self) -> list[tuple[str, Forward, Batches]]:
        """Each that the run makes: what is passed, by what, and how."""
        job, splits = self._job, self._job.data.splits()
        held_out = [name for name in splits if name != "train"]
        scoring = [(name, self._score, self._batches(job.dataset(name))) for name in held_out]
        if self._first:
            return [("first", self._first, self._batches(s)) for s in splits.values()] + scoring
        return scoring

    def start_compiling(self) -> None:
        for _, forward, batches in self.passes():
            forward.program(batches)

    def programs(self) -> list[Program]:
        """Waits to learn how many rows fit."""
        found = (forward.program(each, forward.rows(each)) for _, forward, each in self.passes())
        return list(dict.fromkeys(found))

    def begin(self, weights: Weights, checkpoint: Path | None) -> None:
        """Before any step: does what needs the starting weights, or reads it from a checkpoint."""
        for held_out in filter(None, (self._job.data.validation, self._job.data.test)):
            self._job.task.read_ahead(held_out)
        if not self._saves_first:
            return
        if checkpoint:
            with np.load(checkpoint / FIRST_PASS) as saved:
                self._first_outputs = dict(saved)
        for split in self._job.data.splits():
            self.dataset(split, weights)

    def files(self) -> dict[str, bytes]:
        """What each checkpoint must hold for `begin`."""
        if not self._saves_first:
            return {}
        np.savez(file := io.BytesIO(), **self._first_outputs)  # type: ignore[arg-type]
        return {FIRST_PASS: file.getvalue()}

    def dataset(self, split: str, weights: Weights, must_stop: MustStop = lambda: False) -> Dataset:
        """What the task is given. Its first pass runs the first time."""
        job = self._job
        if self._first and job.first_pass and split not in self._first_outputs:
            batches = self._batches(job.data.splits()[split])
            outputs = self._first(weights, batches, must_stop)
            title = f"{job.first_pass.title} over {split}"
            self._first_outputs[split] = in_order(counted(outputs, batches, title))
        return job.dataset(split, self._first_outputs.get(split))

    def score(self, split: str, weights: Weights, must_stop: MustStop) -> Scored:
        task = self._job.task
        with self._stopwatch.phase("evaluate"):
            dataset = self.dataset(split, weights, must_stop)
            batches, whole = self._batches(dataset), None
            outputs: Outputs = self._score(weights, batches, must_stop)
            if self.keeps_predictions(split):
                outputs = list(outputs)
                whole = in_order(outputs)
            collected = task.collect(outputs, dataset)
            written = self.answers.score(split, weights, must_stop)
            return Scored(task.evaluate(collected, dataset) | written, collected, whole)

    def keeps_predictions(self, split: str) -> bool:
        """A fold's always are, since the whole run is scored by them."""
        job = self._job
        if job.config.data.folds:
            return True
        if split != "validation" or not job.task.predicts_from_outputs:
            return False
        outputs = self._batches(job.dataset(split)).outputs()
        return outputs * job.data.encoder.outputs <= _MOST_PREDICTED

    def write_predictions(self, split: str, scored: Scored, path: Path) -> None:
        task, dataset = self._job.task, self._job.data.splits()[split]
        assert dataset.source is not None
        with np.errstate(all="ignore"):
            predictions = task.predict(dataset, lambda _: scored.outputs)
        rows = Subset(dataset.source, np.unique(dataset.source_rows()))
        write_scored(path, rows, task.encoder.target_names, predictions)


class Answers:
    """What a run has its model write, if anything: answers to score, and samples for the report."""

    def __init__(self, job: Job, compiler: Compiler, weights: Shapes, idle_bytes: int) -> None:
        self._job, self._arguments = job, (weights, compiler, idle_bytes)
        self._most, self._stopwatch = job.task.max_new_tokens, compiler.stopwatch
        has_answers = job.task.generates and job.task.prompter.has_references
        splits = job.data.splits() if has_answers else {}
        self._held_out = {name: split for name, split in splits.items() if name != "train"}

    def programs(self, with_samples: bool = True) -> list[Program]:
        """Waits to learn how many rows fit."""
        found = [p for prompts in self._scored.values() for p in self._programs(prompts)]
        with self._only_for_the_report():
            found += self._programs(self._shown) if with_samples and self._shown else []
        return list(dict.fromkeys(found))

    def score(self, split: str, weights: Weights, must_stop: MustStop) -> Scores:
        prompts = self._scored.get(split)
        return self._answerer.score(weights, prompts, must_stop) if prompts else {}

    def sample(self, run_dir: RunWriter, weights: Weights, step: int, must_stop: MustStop) -> None:
        """Adds these weights' answers to those that the run folder has from before any step."""
        with self._stopwatch.phase("evaluate"), self._only_for_the_report():
            if not (prompts := self._shown):
                return
            answers = self._answerer(weights, prompts, self._most, must_stop=must_stop)
            first = {sample.prompt: sample.before for sample in run_dir.samples()}
            samples = []
            for prompt, answer in zip(prompts, answers, strict=True):
                asked = _as_text(prompt)
                sample = Sample(prompt=asked, reference=prompt.reference, before=answer)
                after = {"before": first.get(asked), "after": answer, "step": step}
                samples.append(sample.model_copy(update=after) if step else sample)
            run_dir.write_samples(samples)

    @cached_property
    def _answerer(self) -> Answerer:
        return Answerer(self._job.task, self._job.model, *self._arguments)

    @cached_property
    def _scored(self) -> dict[str, list[Prompt]]:
        splits = self._held_out if self._job.task.text_metrics else {}
        return {name: self._answerer.scored_prompts(split) for name, split in splits.items()}

    @cached_property
    def _shown(self) -> list[Prompt]:
        """From validation, else test. Asking for more keeps the earlier ones."""
        count = self._job.config.generation.samples
        if not (count and self._held_out):
            return []
        split = next(iter(self._held_out.values()))
        lengths, shuffled = split.lengths(), np.random.default_rng(0).permutation(len(split))
        # The shorter half comes first: those cost less, and leave the model room to answer.
        order = np.argsort(lengths[shuffled] > np.median(lengths), kind="stable")
        chosen = np.sort(shuffled[order[:count]])
        return list(self._job.task.prompter.scored(split.select(chosen)))

    def _programs(self, prompts: list[Prompt]) -> list[Program]:
        return self._answerer.generator.programs(self._answerer.ids(prompts), self._most)

    @contextmanager
    def _only_for_the_report(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (isinstance(error, JaxtrainError) or is_out_of_memory(error)):
                raise
            why = error if isinstance(error, JaxtrainError) else "The device ran out of memory."
            logger.warning("The report will lack sample answers. %s", why)
            self._shown = []


def _as_text(prompt: Prompt) -> str:
    if len(prompt.turns) == 1:
        return prompt.turns[0]["content"]
    return "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt.turns)
