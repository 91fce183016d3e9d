"""What `train`, `sweep` and `compare` each have a trainer do. A routine runs on every worker."""

from collections.abc import Callable
from typing import Any

from hardneg.experiments.runs import checkpoints
from hardneg.experiments.runs.state import EpochRecord
from hardneg.experiments.training.trainer import Trainer

Outcome = dict[str, Any]  # a run's result, with `figures` for its report. Empty if the run is not scored
Routine = Callable[[Trainer], Outcome]


def train_and_score(trainer: Trainer) -> Outcome:
    """Train to the end, and score the best weights on validation and test data."""
    trainer.fit()
    return _score_best(trainer)


def sweep_trial(trainer: Trainer) -> Outcome:
    """Train to the end, or until the sweep stops the trial. Test data is never touched."""
    trainer.fit(should_stop=lambda: trainer.job.run.stopped)
    return {}


def comparison_run(trainer: Trainer) -> Outcome:
    """Do as `train_and_score`, and also note each best epoch's test metrics, to compare runs at equal cost."""

    def note_test_metrics(record: EpochRecord) -> None:
        record["test"] = trainer.measure("test")

    trainer.fit(on_new_best=note_test_metrics)
    return _score_best(trainer)


def _score_best(trainer: Trainer) -> Outcome:
    run = trainer.job.run
    best_epoch = trainer.state.best_epoch
    if trainer.workers.is_leader:
        checkpoints.publish_best(run, best_epoch)
    trainer.workers.barrier()
    checkpoints.load_weights(trainer.model, checkpoints.best_weights(run), run)
    metrics = trainer.measure("val", "test")
    test_rows = trainer.job.data.dataset.split("test")
    figures = trainer.evaluator.illustrate(test_rows, trainer.embedder.inputs, trainer.embed)
    return {"best_epoch": best_epoch, "data_hash": trainer.job.data.digest, "figures": figures} | metrics
