"""Saves, finds and prunes a run's checkpoints and its best weights."""

import logging
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from hardneg.experiments.runs.folder import CHECKPOINTS, WEIGHTS, Run
from hardneg.experiments.runs.state import TrainerState, describe_position
from hardneg.experiments.runs.tensor_files import (
    FORMAT,
    WEIGHTS_FORMAT,
    DamagedCheckpoint,
    Tensors,
    read_header,
    read_tensors,
    write_tensors,
)
from hardneg.miners import InputError

KEPT = 2  # of the checkpoints at the ends of epochs, and as many again within the epoch under way
ARRAYS = ("neighbours", "memory")  # the parts of a state that are stored as tensors
GROUPS = ("model", "optimizer", "random")  # of a checkpoint's tensors

Position = tuple[int, int]  # see `TrainerState.position`

logger = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """A run at the end of a step.

    Attributes:
        state: The counters, the history and the planner's lists.
        model: The weights.
        optimizer: The optimiser's moments.
        random: Within an epoch, the states of every worker's random generators. Each epoch seeds them anew.
    """

    state: TrainerState
    model: Tensors
    optimizer: Tensors
    random: Tensors


def save(run: Run, checkpoint: Checkpoint) -> None:
    """Write a checkpoint and, if its epoch was the best so far, its weights. Then delete what is no longer needed.

    Raises:
        InputError: If a file cannot be written. The earlier checkpoints stay whole.
    """
    state = checkpoint.state
    tensors = {f"{group}/{name}": value for group in GROUPS for name, value in getattr(checkpoint, group).items()}
    tensors |= {name: torch.tensor(getattr(state, name)) for name in ARRAYS if getattr(state, name) is not None}
    earlier = [position for position in _positions(run) if position < state.position]
    try:
        if state.position == (state.best_epoch, 0):
            write_tensors(run.storage, _best(state.epoch), checkpoint.model, {"epoch": state.epoch}, WEIGHTS_FORMAT)
        write_tensors(run.storage, _path(state.position), tensors, vars(state) | dict.fromkeys(ARRAYS), FORMAT)
    except InputError as error:
        start = f"{_named(earlier[-1])}, which is whole" if earlier else "the start"
        raise InputError(
            f"{error} Once that is mended, the same command with --out {run} goes on from {start}."
        ) from error
    logger.info("Saved %s.", _named(state.position))
    _prune(run, state)


def latest(run: Run, say: Callable[[str], None] = logger.info) -> Checkpoint | None:
    """Return the newest whole checkpoint, or None if the run must begin at its start.

    Args:
        run: The run.
        say: Is told of each damaged checkpoint that is passed over.

    Raises:
        InputError: If all that are left are damaged, and more than the first epoch would be lost.
    """
    positions = _positions(run)
    while positions:
        position = positions.pop()
        try:
            return _load(run, position)
        except DamagedCheckpoint as error:
            if not positions and position > (1, 0):
                raise InputError(
                    f"{error} No older checkpoint is left, so restore it, or choose another --out."
                ) from None
            say(f"{error} Falling back to {_named(positions[-1]) if positions else 'the start'}.")
    return None


def state_of(run: Run, say: Callable[[str], None] = logger.info) -> TrainerState | None:
    """Return the state that a resume starts from, as `latest` finds it."""
    checkpoint = latest(run, say)
    return checkpoint.state if checkpoint else None


def final_state(run: Run) -> TrainerState:
    """Return the state of a run that has just ended, without its arrays. This reads no tensor."""
    return TrainerState(**read_header(run.storage, _path(_positions(run)[-1])))


def publish_best(run: Run, epoch: int) -> None:
    """Copy the weights of this epoch, which was the best, to the run's `weights.safetensors`."""
    read_tensors(run.storage, _best(epoch))  # refuses a damaged file
    run.storage.write(WEIGHTS, run.storage.read(_best(epoch)))


def best_weights(run: Run) -> Tensors:
    """Return the weights that did best on validation data: so far, if the run is unfinished.

    Raises:
        InputError: If no epoch is finished, or the file is damaged.
    """
    if WEIGHTS in run.storage.names():
        return read_tensors(run.storage, WEIGHTS)[0]
    state = state_of(run)
    if state is None or not state.epoch:
        raise InputError(f"{run} has not finished an epoch yet.")
    return read_tensors(run.storage, _best(state.best_epoch))[0]


def load_weights(model: nn.Module, weights: Tensors, run: Run) -> None:
    """Put a run's `weights` into `model`, or raise `InputError` if they do not fit it."""
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise InputError(f"The weights in {run} do not fit its encoder, whose code has changed: {cause}") from error


def _load(run: Run, position: Position) -> Checkpoint:
    tensors, header = read_tensors(run.storage, _path(position))
    if position == (header["best_epoch"], 0):
        read_tensors(run.storage, _best(header["best_epoch"]))  # if they are damaged, this epoch must be run again
    header |= {name: tensors[name].numpy() for name in ARRAYS if name in tensors}
    groups = [
        {name.removeprefix(f"{group}/"): value for name, value in tensors.items() if name.startswith(f"{group}/")}
        for group in GROUPS
    ]
    return Checkpoint(TrainerState(**header), *groups)


def _prune(run: Run, state: TrainerState) -> None:
    positions = _positions(run)
    passed = [position for position in positions if position <= state.position]  # any later one was damaged
    ends = [(epoch, steps) for epoch, steps in passed if not steps]
    within = [(epoch, steps) for epoch, steps in passed if steps and epoch == state.epoch]
    kept = {*ends[-KEPT:], *within[-KEPT:]}
    for position in sorted(set(positions) - kept):
        run.storage.delete(_path(position))
    needed = {_best(record["best_epoch"]) for record in state.history[-KEPT:]}
    for name in run.storage.names(CHECKPOINTS):
        if name.startswith("best-") and f"{CHECKPOINTS}/{name}" not in needed:
            run.storage.delete(f"{CHECKPOINTS}/{name}")


def _positions(run: Run) -> list[Position]:
    """Those of the run's checkpoints, oldest first."""
    positions = []
    for name in run.storage.names(CHECKPOINTS):
        at_an_end = re.fullmatch(r"epoch-(\d+)\.safetensors", name)
        within = re.fullmatch(r"step-(\d+)-of-epoch-(\d+)\.safetensors", name)
        if at_an_end:
            positions.append((int(at_an_end[1]), 0))
        elif within:
            positions.append((int(within[2]) - 1, int(within[1])))
    return sorted(positions)


def _path(position: Position) -> str:
    epoch, steps = position
    name = f"step-{steps:07d}-of-epoch-{epoch + 1:04d}" if steps else f"epoch-{epoch:04d}"
    return f"{CHECKPOINTS}/{name}.safetensors"


def _best(epoch: int) -> str:
    return f"{CHECKPOINTS}/best-{epoch:04d}.safetensors"


def _named(position: Position) -> str:
    return f"the checkpoint of {describe_position(*position)}"
