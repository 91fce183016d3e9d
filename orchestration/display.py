"""What the commands print. Users' text is never read as markup."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from hardneg.experiments.report import label
from hardneg.experiments.runs.state import EpochRecord, metrics_of

SHOWN = ("loss", "hardness", "active")


class Display:
    """Lines on standard output and, on a terminal, a progress bar beneath them."""

    def __init__(self) -> None:
        self.console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
        )
        self.bars = Progress(*columns, console=self.console, transient=True, refresh_per_second=4)
        self.bars.disable = not self.console.is_interactive
        self.bar = self.bars.add_task("", total=None)
        self.stage: str | None = None
        self.twentieths: dict[str, int] = {}

    @contextmanager
    def live(self) -> Iterator[Display]:
        with self.bars:
            yield self

    def say(self, line: str) -> None:
        self.console.print(line)

    def status(self, task: str) -> None:
        self.progress(task, 0, 1)

    def progress(self, task: str, done: int, total: int) -> None:
        self.bars.update(self.bar, description=task, completed=min(done, total - 1e-6), total=total)

    def steps(self, task: str, done: int, total: int) -> None:
        """As `progress`, but a log or a pipe gets a line too, at each twentieth."""
        self.progress(task, done, total)
        if self.bars.disable and done < total and 20 * done // total != self.twentieths.get(task, 0):
            self.twentieths[task] = 20 * done // total
            self.say(f"{task}: {done:,} of {total:,}")

    def epoch(self, record: EpochRecord, epochs: int) -> None:
        if record["stage"] == "random" and self.stage not in (None, "random"):
            self.say("Validation has stalled while the mined batches are learned by heart, so mining ends here.")
        metrics, self.stage = record["metrics"], record["stage"]
        primary, score = next(iter(metrics_of(record, "val").items()))
        seconds = sum(metrics_of(record, "seconds").values())
        words = [f"epoch {record['epoch']:>{len(str(epochs))}}/{epochs}", f"{record['stage']:<6}"]
        words += [f"{name} {metrics[key]:.3f}" for name in SHOWN if (key := f"train/{name}") in metrics]
        if "train/active" in metrics:
            words.append(f"batch {metrics['train/batch_size']}")
        words += [f"val {label(primary)} {score:.3f}", f"{seconds:.1f} s"]
        if short := metrics.get("mining/rows_without_negatives"):
            words.append(f"({short:,} rows got no mined negative)")
        if "mining/recall" in metrics:
            words.append(f"(index recall {metrics['mining/recall']:.3f})")
        self.say("  ".join(words))
        if record["warning"]:
            self.say(f"Warning: {record['warning']}")

    def metrics(self, result: dict[str, Any], galleries: dict[str, int], slices: bool = False) -> None:
        for note in result.get("notes", ()):
            self.say(note)
        for split, counts in result["queries"].items():
            left_out = f"; {counts['without_a_match']:,} more have no match" if counts["without_a_match"] else ""
            gallery = f"  gallery of {galleries[split]:,}" if split in galleries else ""
            self.say(f"{split:<4}  {_listed(result[split])}  ({counts['scored']:,} queries{left_out}){gallery}")
            for column, values in result["slices"][split].items() if slices else ():
                for value, metrics in values.items():
                    self.say(f"      {_listed(metrics)}  ({metrics['queries']:,} with {column}={value})")


def _listed(metrics: dict[str, float]) -> str:
    return "  ".join(f"{label(name)} {value:.3f}" for name, value in metrics.items() if name != "queries")
