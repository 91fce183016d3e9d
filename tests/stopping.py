"""Stops a run at a checkpoint, as Ctrl-C would."""

import pytest

from hardneg.experiments.runs import checkpoints
from tests.samples import invoke, tracked


def after_each_checkpoint(monkeypatch, action):
    """Calls `action` with the number of finished epochs or, within an epoch, with that and the number of its steps."""
    save = checkpoints.save

    def save_and_act(run, checkpoint):
        save(run, checkpoint)
        epoch, steps = checkpoint.state.position
        action((epoch, steps) if steps else epoch)

    monkeypatch.setattr(checkpoints, "save", save_and_act)


def stopped_after(position, *arguments):
    def stop(reached):
        if reached == position:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        after_each_checkpoint(patch, stop)
        result = invoke(*arguments)
    assert result.exit_code == 130, result.output
    return result.output


def logged_epochs(run, uri=None):
    client, found = tracked(run, uri)
    assert found.info.status == "FINISHED" and "test/recall_at_1" in found.data.metrics
    return [point.step for point in client.get_metric_history(found.info.run_id, "train/loss")]
