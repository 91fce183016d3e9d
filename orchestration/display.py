"""What the commands print: plain lines, a progress bar, and the summaries of epochs and results."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from hardneg.experiments.report import label
from hardneg.experiments.runs.state import EpochRecord, metrics_of

TRAINING_METRICS = ("loss", "hardness", "active")  # an epoch's line shows those that the objective reports
LINES_PER_TASK = 20  # where there is no bar, `steps` prints a line at each such fraction of a task
ALMOST_DONE = 1e-6  # the bar stays this far from its end, at which rich would stop its clock


class Display:
    """Prints lines to standard output and, on a terminal, keeps a progress bar beneath them.

    Text is never read as rich's markup, because it may come from the user's data.
    """

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._bar.disable = not self._console.is_interactive
        self._task_id = self._bar.add_task("", total=None)
        self._last_stage: str | None = None
        self._last_milestones: dict[str, int] = {}

    @contextmanager
    def live(self) -> Iterator[Display]:
        """Show the progress bar within the block, and remove it afterwards. Yields this display."""
        with self._bar:
            yield self

    def say(self, line: str) -> None:
        """Print a line above the progress bar."""
        self._console.print(line)

    def status(self, task: str) -> None:
        """Show on the bar that a `task` of unknown length is under way."""
        self.progress(task, 0, 1)

    def progress(self, task: str, done: int, total: int) -> None:
        """Show on the bar that `done` of the `total` units of a `task` are finished."""
        self._bar.update(self._task_id, description=task, completed=min(done, total - ALMOST_DONE), total=total)

    def steps(self, task: str, done: int, total: int) -> None:
        """Do as `progress` does. A log or a pipe, which has no bar, gets a line at each twentieth of the task."""
        self.progress(task, done, total)
        if not self._bar.disable or done >= total:
            return
        milestone = LINES_PER_TASK * done // total
        if milestone != self._last_milestones.get(task, 0):
            self._last_milestones[task] = milestone
            self.say(f"{task}: {done:,} of {total:,}")

    def epoch(self, record: EpochRecord, epochs: int) -> None:
        """Print the line of a finished epoch, and any warning about it.

        Args:
            record: The epoch's entry in the run's history.
            epochs: How many epochs the run has in all.
        """
        was_mining = self._last_stage not in (None, "random")
        if was_mining and record["stage"] == "random":
            self.say("Validation has stalled while the mined batches are learned by heart, so mining ends here.")
        self._last_stage = record["stage"]
        self.say(_describe_epoch(record, epochs))
        if record["warning"]:
            self.say(f"Warning: {record['warning']}")

    def metrics(self, result: dict[str, Any], galleries: dict[str, int], slices: bool = False) -> None:
        """Print a result's notes, and a line of metrics for each held-out split.

        Args:
            result: The metrics, as `evaluation.measure` returns them, and perhaps `notes`.
            galleries: The gallery size of each split that has one.
            slices: Whether to also print a line for each slice.
        """
        for note in result.get("notes", ()):
            self.say(note)
        for split, counts in result["queries"].items():
            left_out = f"; {counts['without_a_match']:,} more have no match" if counts["without_a_match"] else ""
            gallery = f"  gallery of {galleries[split]:,}" if split in galleries else ""
            self.say(f"{split:<4}  {_format_metrics(result[split])}  ({counts['scored']:,} queries{left_out}){gallery}")
            if slices:
                self._print_slices(result["slices"][split])

    def _print_slices(self, slices: dict[str, dict[str, dict[str, float]]]) -> None:
        for column, metrics_by_value in slices.items():
            for value, metrics in metrics_by_value.items():
                self.say(f"      {_format_metrics(metrics)}  ({metrics['queries']:,} with {column}={value})")


def _describe_epoch(record: EpochRecord, epochs: int) -> str:
    metrics = record["metrics"]
    width = len(str(epochs))
    fields = [f"epoch {record['epoch']:>{width}}/{epochs}", f"{record['stage']:<6}"]
    for name in TRAINING_METRICS:
        if f"train/{name}" in metrics:
            fields.append(f"{name} {metrics[f'train/{name}']:.3f}")
    if "train/active" in metrics:  # only then can the batch grow
        fields.append(f"batch {metrics['train/batch_size']}")

    first_metric, score = next(iter(metrics_of(record, "val").items()))
    fields.append(f"val {label(first_metric)} {score:.3f}")
    seconds = sum(metrics_of(record, "seconds").values())
    fields.append(f"{seconds:.1f} s")

    rows_without_negatives = metrics.get("mining/rows_without_negatives")
    if rows_without_negatives:
        fields.append(f"({rows_without_negatives:,} rows got no mined negative)")
    if "mining/recall" in metrics:
        fields.append(f"(index recall {metrics['mining/recall']:.3f})")
    return "  ".join(fields)


def _format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(f"{label(name)} {value:.3f}" for name, value in metrics.items() if name != "queries")
