"""What a run has its model write: answers to score, and samples for the report."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from jaxtrain.compiler import Compiler, Program
from jaxtrain.data.prompts import Prompt
from jaxtrain.errors import JaxtrainError
from jaxtrain.hardware.planner import is_out_of_memory
from jaxtrain.inference.answerer import Answerer
from jaxtrain.models.pure_model import Shapes, Weights
from jaxtrain.run_dir.formats import Sample
from jaxtrain.run_dir.writer import RunWriter
from jaxtrain.tasks.metrics import Scores
from jaxtrain.training.job import Job

logger = logging.getLogger(__name__)

MustStop = Callable[[], object]


class Answers:
    """It does nothing for a run that has no such metrics and shows no samples."""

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
