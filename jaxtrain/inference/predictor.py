"""`Predictor`: a model and its task, on whatever devices are here."""

import dataclasses
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial, wraps
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxtrain.checkpoints.program_folder import ProgramFolder, folder_of_saved
from jaxtrain.compiler import Compiler, total_bytes
from jaxtrain.config.load import load_config
from jaxtrain.config.schema import NEW_TOKENS, HardwareConfig
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.base import find_column
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.predictions import Predictions
from jaxtrain.data.prompts import Prompt, rows_as_prompts
from jaxtrain.data.report import SplitReport
from jaxtrain.data.sources.base import Source
from jaxtrain.errors import UserError
from jaxtrain.hardware.devices import start_backend
from jaxtrain.hardware.precision import Float16OverflowError, native_precisions
from jaxtrain.hardware.program_cache import backed_by
from jaxtrain.inference.answerer import Answerer
from jaxtrain.inference.forward import Forward, counted
from jaxtrain.inference.generator import GREEDY
from jaxtrain.kernels.context import active_platform, wide_range
from jaxtrain.loading.find import saved_source, starting_source
from jaxtrain.loading.identity import check_saved_code
from jaxtrain.loading.model import DEEP, Model
from jaxtrain.models.generation import Sampler
from jaxtrain.models.pure_model import Mode, Shapes, Weights
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.formats import ModelCard
from jaxtrain.run_dir.snapshot import Snapshot
from jaxtrain.tasks.metrics import Scores
from jaxtrain.tasks.optional_metrics import check_names
from jaxtrain.tasks.task import FirstPass, OnBatch, Outputs, Task, in_order

logger = logging.getLogger(__name__)

_OUTPUTS_AT_ONCE = 2**22
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _widening(method: _Method) -> _Method:
    """If float16 overflows, the predictor takes a wider precision, and the method runs again."""

    @wraps(method)
    def run(self: "Predictor", *arguments: Any, **named: Any) -> Any:
        while True:
            try:
                return method(self, *arguments, **named)
            except Float16OverflowError:
                self.release()
                self.compiler = self.compiler.widened(self.model.has_wide_range)
                self._forwards, self._weights = {}, {}
                vars(self).pop("_answerer", None)

    return cast(_Method, run)


class Predictor:
    def __init__(self, task: Task, model: Model, compiler: Compiler, needs: ModelNeeds) -> None:
        self.config, self.encoder, self.task = task.config, task.encoder, task
        self.model, self.compiler, self.needs = model, compiler, needs
        self.program_folder: ProgramFolder | None = None
        self._run_dir: RunDir | None = None
        self._factory: Any = None
        self._reading: Callable[[], AbstractContextManager[None]] = nullcontext
        """Surrounds each use of the saved files."""
        self._forwards: dict[OnBatch, Forward] = {}
        self._weights: dict[bool, Weights] = {}

    @classmethod
    def saved_in(
        cls,
        folder: Path,
        factory: Any = None,
        loss: Any = None,
        metrics: Any = None,
        snapshot: Snapshot | None = None,
    ) -> "Predictor":
        """That of a run's `model/`, which may be in a `snapshot`."""
        card, origin = ModelCard.read(folder), saved_source(folder, factory)
        config, needs = card.config(), origin.needs()
        encoder = Encoder.load(folder, needs.tokenizer)
        task = origin.task.of(config, encoder, origin.traits, loss).with_metrics(metrics or {})
        model = Model(origin, encoder, card.seed)

        hardware = HardwareConfig()
        devices = start_backend(hardware)
        check_saved_code(folder, card, model, task)
        # Weights that were trained in bfloat16 may overflow in float16, so 16 bits must match.
        # A CPU keeps to float32, so that its predictions do not depend on the CPU model.
        native = native_precisions(devices[0])
        is_kept = card.precision in native and native[0] != "float32"
        precision = card.precision if is_kept else "float32"
        compiler = Compiler.for_devices(
            devices, hardware, precision, origin.traits.attends, wide_range=card.wide_range
        )
        predictor = cls(task, model, compiler, needs)
        if snapshot:
            predictor._reading = snapshot.reading
            encoder.attach(needs.tokenizer and snapshot.reading()(needs.tokenizer))
        place = snapshot.original(folder) if snapshot else folder
        predictor.program_folder = folder_of_saved(place, devices[0])
        predictor._run_dir, predictor._factory = RunDir(folder.absolute().parent), factory
        return predictor

    def with_task(self, task: Task) -> "Predictor":
        """For other columns. The two share their weights."""
        other = Predictor(task, self.model, self.compiler, self.needs)
        other._weights = self._weights
        return other

    def configure(self, overrides: Mapping[str, Any]) -> None:
        """Changes how files are read, and how answers are written and scored, before any is."""
        self.config = load_config(self.config, overrides)
        self.task = dataclasses.replace(self.task, config=self.config)
        if "data.inputs" in overrides and self.config.data.inputs:
            self.encoder.inputs.read_from(self.config.data.inputs)
        if any(not key.startswith("data.") for key in overrides):
            self.task.check(self.config, None)
            self.check_metrics()

    def check_metrics(self) -> None:
        check_names(self.config, self.task.list_metrics(lambda function: None))

    def open(self, data: Any, key: str) -> Source:
        """It is read as the run's own data was, unless `configure` has changed that."""
        source = self.encoder.reading(self.task.open(data, self.config.data, key))
        for name in self.config.data.inputs or ():
            find_column(source, name, "data.inputs")
        return source

    @_widening
    def evaluate(self, data: Source | Dataset) -> Scores:
        refuse_weights(data)
        dataset, counts = (data, {}) if isinstance(data, Dataset) else self.encode(data, True)
        prompts = self._answerer.scored_prompts(dataset) if self.task.text_metrics else []
        with backed_by(self.program_folder):
            if (first := self.task.first_pass(False)) and first.of_starting_weights:
                with self._reading():
                    dataset = first.dataset(dataset, self._as_it_started(first, dataset))
            outputs = self.task.collect(self._forward(self.task.outputs, dataset), dataset)
            written = self._answerer.score(self._ready_for(prompts), prompts) if prompts else {}
        scores = self.task.evaluate(outputs, dataset) | written | counts
        if self.encoder.labels and scores.get("loss", 0) is None:
            deque(self.predict_encoded(dataset), maxlen=0)  # Its refusal names the row.
        return scores

    def predict(
        self, source: Source, *, features: bool = False, system: str | None = None
    ) -> Iterator[Predictions]:
        """For consecutive blocks of rows, so that memory does not grow with rows times classes."""
        task = self.task
        check_system(task, system)
        if task.instead_of_predict:
            raise UserError(task.instead_of_predict)
        if features and (task.outputs_at != "example" or "backbone" not in self.model.modules):
            raise UserError(
                "Features need one vector for each row, from the module's attribute `backbone`, "
                "and this model has none."
            )
        if task.generates:
            prompts = _warning_of_gaps(rows_as_prompts(task.prompter, source, system))
            with backed_by(self.program_folder):
                yield Predictions(self._answer_all(prompts))
            return
        yield from self.predict_encoded(self.encode(source, targets=False)[0], features)

    def predict_encoded(self, dataset: Dataset, features: bool = False) -> Iterator[Predictions]:
        task, width = self.task, max(self.encoder.outputs, 1024 * features, 1)
        with backed_by(self.program_folder):
            for block in self._blocks(dataset, _OUTPUTS_AT_ONCE // width):
                run = partial(self._finite_outputs, block, dataset)
                found = task.predict(block, run)
                if features and not task.predicts_features:
                    found = dataclasses.replace(found, features=run(task.features))
                yield found

    @_widening
    def _answer_all(self, prompts: Sequence[Prompt]) -> list[str]:
        return self._answerer.answer_all(self._ready_for(prompts), prompts)

    def _as_it_started(self, first: FirstPass, dataset: Dataset) -> np.ndarray:
        """A first pass's outputs, from the model that the run started with."""
        needs = "These scores compare the model with the one that it started from"
        if self._run_dir is None:
            raise UserError(f"{needs}, and this one has not been trained here. Name a run.")
        if not self._run_dir.has_record:
            raise UserError(f"{needs}. Name the whole run folder, not a copy of its model/.")
        config = self._run_dir.record().config
        if (source := starting_source(config, self._factory, self._run_dir)) is None:
            raise UserError(f"{needs}, and {config.model.pretrained} has changed. Restore it.")
        self.release()
        model = Model(source, self.encoder, config.seed)
        starting = Predictor(self.task, model, self.compiler, self.needs)
        return in_order(starting._forward(first.function, dataset, title=first.title))

    def encode(
        self, source: Source, targets: bool, log: Callable[[int, str], None] = logger.log
    ) -> tuple[Dataset, dict[str, Any]]:
        """Also says, and returns, how much was missing, unseen or left out."""
        dataset, counts = self.encoder.encode(source, targets=targets)
        report, own = SplitReport.of(len(dataset), counts), self.encoder.input_names
        is_renamed = self.task.predicts_features and not all(map(source.find, own))
        if is_renamed or self.encoder.inputs.other_columns(source):
            found = ", ".join(self.encoder.inputs.find_columns(source))
            log(logging.INFO, f"{source.name}: using {found}. data.inputs can name others.")
        for line in report.lines(source.name):
            log(logging.INFO, line)
        for line in report.warnings(source.name, self.encoder.inputs):
            log(logging.WARNING, line)
        return dataset, report.model_dump(exclude={"examples"}, exclude_defaults=True)

    def _blocks(self, dataset: Dataset, outputs: int) -> Iterator[Dataset]:
        """Of about that many outputs each. A row's examples stay together."""
        rows = dataset.source_rows()
        each = np.ones(len(rows), int) if self.task.outputs_at == "example" else dataset.lengths()
        firsts = np.flatnonzero(np.diff(np.cumsum(each) // max(outputs, 1), prepend=-1))
        edges = np.unique([*np.searchsorted(rows, rows[firsts]), len(rows)])
        return (dataset.select(np.arange(start, end)) for start, end in pairwise(edges))

    @_widening
    def _finite_outputs(self, block: Dataset, whole: Dataset, function: OnBatch) -> Any:
        outputs = in_order(self._forward(function, block, whole))
        for part in jax.tree.leaves(outputs):
            if (bad := ~np.isfinite(part).reshape(len(part), -1).all(axis=1)).any():
                rows, source = block.source_rows(), block.source
                assert source is not None
                is_by_token = self.task.outputs_at != "example"
                rows = np.repeat(rows, block.lengths() if is_by_token else len(bad) // len(rows))
                raise UserError(
                    f"{source.locate(int(rows[bad.argmax()]))}: the model's output is not a finite "
                    "number. Look for a value that is far beyond those of the training data."
                )
        return jax.tree.map(lambda part: self.encoder.inputs.by_row(part, block), outputs)

    @_widening
    def generate(
        self, asked: Mapping[str, Any], system: str | None, most: int, seed: int, **sampling: Any
    ) -> list[str]:
        """`asked` holds texts or chats, by the names that messages give them."""
        prompter, sampler = self.task.prompter, Sampler(**sampling)
        if not isinstance(seed, int | np.integer):
            raise UserError(f"seed is {seed!r}. Give a whole number; each gives other draws.")
        if not sampler.temperature and (sampler.top_k or sampler.top_p):
            logger.warning("At a temperature of 0, top_k and top_p change nothing. Raise it.")
        for_files = self.config.generation.max_new_tokens
        if most == NEW_TOKENS and for_files not in (None, most):
            logger.warning(
                "generate stops at %d tokens: generation.max_new_tokens, which is %d, is for "
                "files. Give generate its own max_new_tokens.",
                *(most, for_files),
            )
        prompts = _warning_of_gaps([prompter.given(asked[name], system, name) for name in asked])
        with backed_by(self.program_folder):
            weights = self._ready_for(prompts, most, sampler)
            generator = self._answerer.generator
            if prompts and (room := min(generator.room(each.ids) for each in prompts)) < most:
                logger.warning(
                    "The model has %d positions, which leaves room for %d new tokens%s.",
                    *(generator.positions, room, " after the longest prompt" * (len(prompts) > 1)),
                )
            return self._answerer(weights, prompts, most, sampler=sampler, seed=seed)

    @cached_property
    def _answerer(self) -> Answerer:
        return Answerer(self.task, self.model, self._shapes(self._writes_in_a_loop), self.compiler)

    @property
    def _writes_in_a_loop(self) -> bool:
        """In a loop the CPU copies each layer's weights and cache, for every token."""
        return self.model.layers >= DEEP and self.compiler.chip is not None

    def _ready_for(
        self, prompts: Sequence[Prompt], most: int | None = None, sampler: Sampler = GREEDY
    ) -> Weights:
        """The weights, which load while the programs compile."""
        most = self.task.max_new_tokens if most is None else most
        self._answerer.generator.start_compiling(self._answerer.ids(prompts), most, sampler)
        return self.weights(self._writes_in_a_loop)

    def release(self) -> None:
        """Makes room on the devices for another model. These weights load again if needed."""
        self._weights.clear()

    def module(self) -> Any:
        with wide_range(self.compiler.wide_range), active_platform(self.compiler.platform):
            return self.model.module(self.weights(), Mode(precision=self.compiler.precision))

    def weights(self, scan: bool = False) -> Weights:
        """Stacked to `scan`. Only one form is kept, since a large model has no room for two."""
        if scan not in self._weights:
            self._weights.clear()
            with self._reading():
                weights = self.model.load(self._shapes(scan), self.compiler)
            self._weights[scan] = weights
        return self._weights[scan]

    def _shapes(self, scan: bool) -> Shapes:
        params, buffers, frozen = self.model.held(self.compiler.precision, scan=scan)
        shapes = params | buffers | frozen
        return self.compiler.as_state(shapes, total_bytes(shapes) > self.compiler.memory_limit / 2)

    def _forward(
        self, function: OnBatch, dataset: Dataset, *peers: Dataset, title: str = "Running the model"
    ) -> Outputs:
        """With `peers`, it takes the shape that they would, and so needs no other program."""
        scan = self.model.layers >= DEEP
        batches = self.task.batches(dataset, self.compiler, peers=peers)
        if function not in self._forwards:
            self._forwards[function] = Forward(
                function, self.model, self._shapes(scan), self.compiler
            )
        self._forwards[function].program(batches)  # It compiles while the weights load.
        outputs = self._forwards[function](self.weights(scan), batches)
        return counted(outputs, batches, title)


def check_system(task: Task, system: str | None) -> None:
    if system is not None and (task.has_encoder or not task.generates):
        raise UserError(
            f"--system is for a model that chats, not {task.config.task}. Leave it out."
        )


def refuse_weights(data: Source | Dataset) -> None:
    if isinstance(data, Source) and data.weights:
        raise UserError("Each row counts once in an evaluation. Give (x, y), without weights.")


def _warning_of_gaps(prompts: list[Prompt]) -> list[Prompt]:
    for part, count in Counter(part for prompt in prompts for part in set(prompt.left_out)).items():
        logger.warning("The chat template leaves out %s, in %d of the prompts.", part, count)
    return prompts
