"""No registered part ever uses a positive or unknown pair as a negative."""

import numpy as np
import pytest
import torch

from hardneg.experiments import parts
from hardneg.miners import NEGATIVE, POSITIVE, UNKNOWN, Embeddings, Epoch, planners
from tests.pairs import random_relations


@pytest.mark.parametrize("name", parts.BUILT_IN["planner"])
@pytest.mark.parametrize("seed", range(8))
def test_planners_mine_only_negatives(name, seed, monkeypatch):
    relations, planner = random_relations(seed), parts.build("planner", {"use": name})
    if planner.stage(1) == "gps" and relations.places is None:
        relations = random_relations(seed := next(s for s in range(99) if random_relations(s).places))
    offered, pack = [], planners.pack
    monkeypatch.setattr(planners, "pack", lambda *a, **k: offered.extend(a[3:4]) or pack(*a, **k))
    vectors, lists = np.random.default_rng(seed).normal(size=(2, 60, 4)), None
    for number in range(1, 7):
        epoch = Epoch(number, 8, relations, seed)
        if planner.refreshes(number):
            lists = planner.search(epoch, Embeddings(*vectors), np.arange(60))
        batches = np.array(planner.plan(epoch, lists))
        if not relations.two_views:
            assert (relations.between(batches[:, ::2], batches[:, 1::2]) == POSITIVE).all()
    assert bool(offered) == (name != "random")
    for lists in offered:
        assert (relations.between(np.arange(60)[:, None], lists)[lists >= 0] == NEGATIVE).all()


@pytest.mark.parametrize("name", parts.BUILT_IN["objective"])
@pytest.mark.parametrize("two_views", [True, False])
def test_objectives_ignore_rows_that_are_unknown_to_the_rest(name, two_views):
    """The last two rows are positives of each other only, so they can be neither anchors nor negatives."""
    torch.manual_seed(0)
    pair = torch.arange(10) // 2
    block = torch.where(pair[:, None] == pair, POSITIVE, NEGATIVE).to(torch.int8)
    block[8:, :8] = block[:8, 8:] = UNKNOWN
    if not two_views:
        block.fill_diagonal_(UNKNOWN)
    queries, references = torch.randn(2, 10, 6, dtype=torch.float64).unbind()
    queries[8:] = references[8:] = references[0] + 0.01  # as hard as can be
    queries.requires_grad_(), references.requires_grad_()
    loss = parts.build("objective", {"use": name})(queries, references if two_views else None, block)
    loss.value.backward()
    assert queries.grad[:8].abs().sum() > 0 and queries.grad[8:].abs().sum() < 1e-12
    assert not two_views or references.grad[8:].abs().sum() < 1e-12


@pytest.mark.parametrize("name", parts.BUILT_IN["objective"])
@pytest.mark.parametrize("two_views", [True, False])
def test_a_batch_of_positives_gives_a_zero_that_is_attached_to_the_graph(name, two_views):
    queries = torch.randn(6, 4, requires_grad=True)
    loss = parts.build("objective", {"use": name})(queries, queries if two_views else None, torch.ones(6, 6))
    loss.value.backward()
    assert loss.value == 0 and loss.anchors == 0 and queries.grad.abs().max() < 1e-6
