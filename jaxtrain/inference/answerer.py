"""`Answerer`: a task's prompts in; text, or its metrics, out."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, cast

from jaxtrain.compiler import Compiler
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.prompts import Prompt
from jaxtrain.hardware.precision import Float16OverflowError
from jaxtrain.inference.forward import MustStop
from jaxtrain.inference.generator import Generator
from jaxtrain.inference.schedule import NotFiniteError
from jaxtrain.inference.seq2seq import Seq2SeqGenerator
from jaxtrain.loading.model import Model
from jaxtrain.models.pure_model import Mode, Shapes, Weights
from jaxtrain.tasks.metrics import Scores
from jaxtrain.tasks.seq2seq import Seq2Seq
from jaxtrain.tasks.task import Task
from jaxtrain.tasks.text_metrics import check_references, text_scores

logger = logging.getLogger(__name__)


class Answerer:
    def __init__(
        self, task: Task, model: Model, weights: Shapes, compiler: Compiler, idle_bytes: int = 0
    ) -> None:
        self._task, self._settings = task, task.config.generation
        module = partial(model.module, mode=Mode(precision=compiler.precision))
        self.generator: Generator | Seq2SeqGenerator
        if task.has_encoder:
            seq2seq = cast(Seq2Seq, task)
            self.generator = Seq2SeqGenerator(module, weights, compiler, seq2seq, idle_bytes)
        else:
            ends = {*task.encoder.end_ids, *model.source.end_ids()}
            self.generator = Generator(module, weights, compiler, ends, idle_bytes)
        self._told: set[str] = set()
        self._is_float16 = compiler.precision == "float16"

    def scored_prompts(self, dataset: Dataset) -> list[Prompt]:
        """Checked, so that a mistake is found before any time is spent."""
        prompts = list(self._task.prompter.scored(dataset))
        check_references(self._task.text_metrics, prompts, self._settings.answer_pattern)
        return prompts

    def ids(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        for prompt in prompts:
            self.generator.check(prompt.ids, prompt.locate)
        return [piece for prompt in prompts for piece in (prompt.ids, *prompt.rest)]

    def __call__(
        self, weights: Weights, prompts: Sequence[Prompt], max_new_tokens: int, **options: Any
    ) -> list[str]:
        answers = self._write(weights, self.ids(prompts), max_new_tokens, **options)
        return self._as_texts(prompts, answers)

    def answer_all(
        self, weights: Weights, prompts: Sequence[Prompt], must_stop: MustStop = lambda: False
    ) -> list[str]:
        """Uses the config's settings. Warns of truncated answers, as they may go unread."""
        most, pieces = self._task.max_new_tokens, self.ids(prompts)
        answers = self._write(weights, pieces, most, must_stop=must_stop)
        positions = self.generator.positions
        limits = Counter(
            f"generation.max_new_tokens, which is {most}"
            if len(answer) == most
            else f"the last of the model's {positions} positions"
            for piece, answer in zip(pieces, answers, strict=True)
            if len(answer) == min(most, self.generator.room(piece))
        )
        for limit in sorted(limits.keys() - self._told):
            logger.warning(
                "%d of %d answers were stopped at %s.", limits[limit], len(answers), limit
            )
            self._told.add(limit)
        return self._as_texts(prompts, answers)

    def score(
        self, weights: Weights, prompts: Sequence[Prompt], must_stop: MustStop = lambda: False
    ) -> Scores:
        names = self._task.text_metrics
        try:
            answers = self.answer_all(weights, prompts, must_stop)
        except NotFiniteError:  # As its loss is, a diverged model's scores are null.
            return dict.fromkeys(names)
        references = [prompt.reference for prompt in prompts]
        return text_scores(names, answers, references, self._settings.answer_pattern)

    def _write(self, *arguments: Any, **options: Any) -> list[list[int]]:
        try:
            return self.generator(*arguments, **options)
        except NotFiniteError as error:
            if self._is_float16:
                raise Float16OverflowError from error
            raise

    def _as_texts(self, prompts: Sequence[Prompt], answers: list[list[int]]) -> list[str]:
        prompter, pieces = self._task.prompter, iter(answers)
        return [prompter.answer(p, list(chain(*islice(pieces, 1 + len(p.rest))))) for p in prompts]
