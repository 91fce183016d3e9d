"""No registered part ever uses a positive or unknown pair as a negative."""

import numpy as np
import pytest
import torch

from hardneg.experiments.config import parts
from hardneg.miners import NEGATIVE, POSITIVE, UNKNOWN, Embeddings, Epoch, nearby_negatives
from tests.pairs import random_relations

OBJECTIVES = [({"use": name}, two_views) for name in parts.BUILT_IN["objective"] for two_views in (True, False)]
OBJECTIVES += [({"use": "triplet", "mining": mining, "margin": 2}, False) for mining in ("semi-hard", "random")]
OBJECTIVES.remove(({"use": "soft-thresholds"}, False))


@pytest.mark.parametrize("name", parts.BUILT_IN["planner"])
@pytest.mark.parametrize("seed", range(8))
def test_planners_mine_only_negatives(name, seed):
    relations, planner = random_relations(seed), parts.build("planner", {"use": name})
    if name == "gps":
        relations = next(found for s in range(seed, 99) if (found := random_relations(s)).places)
    table, lists = Embeddings(*np.random.default_rng(seed).normal(size=(2, 60, 4))), None
    mined = [nearby_negatives(8, relations)] if name == "gps" else []
    for number in range(1, 7):
        epoch = Epoch(number, 8, relations, seed, of=6)
        if planner.refreshes(number):
            mined.append(lists := planner.settle(epoch, table, planner.search(epoch, table, np.arange(60))))
        rows = np.concatenate(planner.plan(epoch, lists))
        if not relations.two_views:  # each item stands beside a positive or, under assignment, its negative
            allowed = {POSITIVE, NEGATIVE} if name == "assignment" else {POSITIVE}
            assert set(relations.between(rows[::2], rows[1::2])) == allowed
    assert bool(mined) == (name != "random")
    for lists in mined:
        assert set(relations.between(np.arange(60)[:, None], lists)[lists >= 0]) == {NEGATIVE}


@pytest.mark.parametrize(("part", "two_views"), OBJECTIVES)
@pytest.mark.parametrize("relation", [UNKNOWN, NEGATIVE])
def test_only_negatives_are_pushed_apart(part, two_views, relation):
    """Mirroring the last two rows changes only how they stand to the rest, which matters only if as negatives."""
    pair = torch.arange(10) // 2
    block = torch.where(pair[:, None] == pair, POSITIVE, NEGATIVE).to(torch.int8)
    block[8:, :8] = block[:8, 8:] = relation
    block.fill_diagonal_(POSITIVE if two_views else UNKNOWN)
    views = torch.randn(2, 10, 6, dtype=torch.float64, generator=torch.manual_seed(0))
    views[:, 8:] = views[:, :2] + 0.1  # as hard as can be

    def loss():
        objective = parts.build("objective", part)
        objective.generator.manual_seed(0)
        return objective(views[0], views[1] if two_views else None, block).value.item()

    before = loss()
    views[:, 8:] *= -1
    assert before > 0 and (loss() == pytest.approx(before, rel=1e-9)) == (relation == UNKNOWN)


@pytest.mark.parametrize(("part", "two_views"), OBJECTIVES)
def test_a_batch_of_positives_gives_a_zero_that_is_attached_to_the_graph(part, two_views):
    part = part | ({"hard_negative": False} if part["use"] == "soft-thresholds" else {})
    queries = torch.randn(6, 4, requires_grad=True)
    loss = parts.build("objective", part)(queries, queries if two_views else None, torch.ones(6, 6))
    loss.value.backward()
    assert loss.value == 0 and loss.anchors == 0 and queries.grad.abs().max() < 1e-6


@pytest.mark.parametrize(("part", "two_views"), [case for case in OBJECTIVES if "semi-hard" not in case[0].values()])
def test_a_step_never_waits_for_its_device(part, two_views):
    """Tensors on the meta device hold no values, so whatever looks at one fails. Semi-hard mining must look."""
    objective, queries = parts.build("objective", part).to("meta"), torch.empty(8, 4, device="meta", requires_grad=True)
    objective.checks_input = False  # as in the training loop
    objective(
        queries, queries if two_views else None, torch.empty(8, 8, dtype=torch.int8, device="meta")
    ).value.backward()
    assert queries.grad.shape == (8, 4)
