"""Queries against a corpus: the rule, mining and the losses, each against a plain version."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

from hardneg.miners import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    Embeddings,
    HardBatches,
    InputError,
    Relations,
    Selection,
    batch_hard,
    mine,
)
from hardneg.models import InfoNCE, PairLoss, Triplet


def random_corpus(seed):
    rng = np.random.default_rng(seed)
    shape = int(rng.integers(5, 20)), int(rng.integers(30, 70))
    pairs = zip(*(rng.integers(size, size=40).tolist() for size in shape), strict=True)
    columns = {"judgements": {pair: [POSITIVE, POSITIVE, UNKNOWN, NEGATIVE][rng.integers(4)] for pair in pairs}}
    for side, size in zip(("query", "reference"), shape, strict=True):
        columns[f"{side}_content"] = rng.integers(150, size=size).tolist()
        if seed % 2:
            columns[f"{side}_labels"] = [label or None for label in rng.integers(12, size=size).tolist()]
    return shape, columns


def plain_relation(columns, i, j):
    if (i, j) in columns["judgements"]:
        return columns["judgements"][i, j]
    queries, references = columns["query_content"], columns["reference_content"]
    known = [{queries[q], references[r]} for (q, r), kind in columns["judgements"].items() if kind == POSITIVE]
    if queries[i] == references[j] or {queries[i], references[j]} in known:
        return POSITIVE
    if "query_labels" not in columns:
        return NEGATIVE
    labels = columns["query_labels"][i], columns["reference_labels"][j]
    if None in labels:
        return UNKNOWN
    return POSITIVE if labels[0] == labels[1] else NEGATIVE


@pytest.mark.parametrize("seed", range(12))
def test_the_rule_and_the_mined_negatives_are_the_plain_ones(seed):
    shape, columns = random_corpus(seed)
    relations = Relations.from_judgements(shape, **columns)
    plain = np.array([[plain_relation(columns, i, j) for j in range(shape[1])] for i in range(shape[0])])
    np.testing.assert_array_equal(relations.among(range(shape[0]), range(shape[1])), plain)

    rng, contents = np.random.default_rng(seed), np.array(columns["reference_content"])
    queries, references = rng.normal(size=(shape[0], 4)), rng.normal(size=(150, 4))[contents]
    mined = mine(Embeddings(queries, references, "dot"), relations, Selection(3)).negatives
    for i, scores in enumerate(queries @ references.T):
        firsts = [j for j in range(shape[1]) if contents[j] not in contents[:j]]
        eligible = [j for j in firsts if (plain[i, contents == contents[j]] == NEGATIVE).all()]
        assert mined[i][mined[i] >= 0].tolist() == sorted(eligible, key=lambda j: -scores[j])[:3]


def test_a_margin_starts_from_the_best_judged_positive():
    relations = Relations.from_judgements((1, 5), {(0, 1): POSITIVE, (0, 3): POSITIVE})
    table = Embeddings([[1.0]], [[0.9], [0.8], [0.7], [0.6], [0.5]], "dot")
    for method in ("top", "dss", "assignment"):
        assert mine(table, relations, Selection(2, method, margin=0.05)).negatives.tolist() == [[2, 4]]
    assert mine(table, relations, Selection(2, per_identity=1)).negatives.tolist() == [[0, -1]]


def test_planners_refuse_a_corpus():
    with pytest.raises(InputError, match="use mine"):
        HardBatches(Relations.from_judgements((4, 8), {}), 2)


def test_losses_take_more_references_than_queries():
    queries, references = torch.randn(10, 4, generator=torch.manual_seed(0)).split([3, 7])
    block = Relations.from_judgements((3, 7), {(i, i): POSITIVE for i in range(3)}).among(range(3), range(7))
    logits = normalize(queries) @ normalize(references).T / 0.07
    expected = (cross_entropy(logits, torch.arange(3)) + cross_entropy(logits.T[:3], torch.arange(3))) / 2
    torch.testing.assert_close(InfoNCE(smoothing=0)(queries, references, block).value, expected)

    distances = torch.cdist(queries, references)
    hardest = distances.where(torch.tensor(block) == NEGATIVE, torch.inf).min(dim=1)
    assert batch_hard(queries, block, references)[2].equal(hardest.indices) and hardest.indices.max() >= 3
    expected = (distances.diagonal() - hardest.values + 9).mean()
    torch.testing.assert_close(Triplet(margin=9, swap=False)(queries, references, block).value, expected)
    for objective in (PairLoss(), Triplet(mining="semi-hard", margin=9), Triplet(mining="random", margin=9)):
        assert objective(queries, references, block).value > 0
