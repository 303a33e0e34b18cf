"""The steps after which the loop does more than train."""

from dataclasses import dataclass

from jaxtrain.config.limits import MOST_STEPS
from jaxtrain.config.schema import Config
from jaxtrain.errors import UserError


@dataclass(frozen=True)
class Calendar:
    total: int
    epoch: int
    log_every: int
    evaluate_every: int | None
    save_every: int | None
    """None if checkpoints follow a timer."""
    profile: tuple[int, ...]
    """The steps after which a trace starts and stops."""

    @classmethod
    def of(cls, config: Config, steps_per_epoch: int) -> "Calendar":
        def in_steps(every: int | str) -> int | None:
            return every if isinstance(every, int) else {"epoch": steps_per_epoch}.get(every)

        training, profile = config.training, config.logging.profile
        if (total := training.steps or training.epochs * steps_per_epoch) > MOST_STEPS:
            raise UserError(
                f"training.epochs makes {total:,} steps, over {MOST_STEPS:,}. Lower it."
            )
        is_validated = config.data.is_validated
        return cls(
            total=total,
            epoch=steps_per_epoch,
            log_every=config.logging.every,
            evaluate_every=in_steps(training.evaluate_every) if is_validated else None,
            save_every=in_steps(config.checkpoint.every),
            profile=(profile[0] - 1, profile[1]) if profile else (),
        )

    def next_stop(self, step: int, at_records: bool) -> int:
        records = self.log_every if at_records else None
        periods = filter(None, (self.epoch, records, self.evaluate_every, self.save_every))
        multiples = [step - step % period + period for period in periods]
        return min(self.total, *multiples, *(edge for edge in self.profile if edge > step))

    def logs(self, step: int) -> bool:
        periodic = step % self.log_every == 0 or step % self.epoch == 0
        return periodic or self.evaluates(step) or step == self.total

    def evaluates(self, step: int) -> bool:
        return self.evaluate_every is not None and step % self.evaluate_every == 0

    def saves(self, step: int) -> bool:
        return self.save_every is not None and step % self.save_every == 0
