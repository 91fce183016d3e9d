"""The library's `mine`, against brute force."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from hardneg.miners import NEGATIVE, POSITIVE, REASONS, Embeddings, InputError, Relations, Selection, mine
from hardneg.miners.negatives import miner
from tests.miners.search.test_exact import METRICS, brute_scores
from tests.pairs import random_columns


def eligible(table, relations, selection):
    """For each row, the rows that pass every filter but the cap, hardest first; and all the scores."""
    scores, block = brute_scores(table.queries, table.references, table.metric), relations.among(range(len(relations)))
    contents, lists = relations.references.contents, []
    for row, own in enumerate(scores):
        positives = own[[row]] if relations.two_views else own[block[row] == POSITIVE]
        keep = np.array([(block[row, contents == content] == NEGATIVE).all() for content in contents])
        keep &= [selection.method == "assignment" or contents[at] not in contents[:at] for at in range(len(own))]
        if selection.method == "semi-hard":
            best = positives.max(initial=-np.inf)
            keep &= (own < best) & (own > best - selection.band)
        elif selection.margin is not None and len(positives):
            keep &= own <= positives.max() - selection.margin * abs(positives.max())
        keep &= own >= (-np.inf if selection.min_score is None else selection.min_score)
        keep &= own <= (np.inf if selection.max_score is None else selection.max_score)
        ranking = [at for at in np.argsort(-own, kind="stable") if keep[at]]
        lists.append(ranking[selection.min_rank - 1 : selection.max_rank])
    return lists, scores


def random_case(seed, /, **settings):
    rng = np.random.default_rng(seed)
    relations = Relations(**random_columns(seed))
    queries, references = rng.normal(size=(2, 60, 5))
    table = Embeddings(queries, queries + references if relations.two_views else queries, METRICS[seed % 3])
    low, high = np.quantile(brute_scores(table.queries, table.references, table.metric), [0.3, 0.95])
    filters = {
        "min_score": low,
        "max_score": high,
        "min_rank": 3,
        "max_rank": 14,
        "margin": [None, 0, 0.3][seed // 3 % 3],
    }
    filters = {name: value for name, value in filters.items() if rng.random() < 0.4}
    return table, relations, Selection(int(rng.integers(1, 9)), **filters | settings)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(miner, "BLOCK", 25)


@pytest.mark.parametrize("method", ["top", "semi-hard"])
@pytest.mark.parametrize("seed", range(30))
def test_the_hardest_eligible_negatives_are_found_and_each_shortfall_has_a_reason(seed, method):
    table, relations, selection = case = random_case(seed, method=method, band=0.6)
    (lists, scores), mined = eligible(*case), mine(*case)
    assert [row[row >= 0].tolist() for row in mined.negatives] == [found[: selection.negatives] for found in lists]
    listed = mined.negatives >= 0
    np.testing.assert_allclose(mined.scores[listed], np.take_along_axis(scores, mined.negatives, 1)[listed], rtol=1e-6)
    assert ((mined.reasons > 0) == ~listed[:, -1]).all()
    unfiltered = eligible(table, relations, Selection(1, margin=None))[0]
    for row in np.flatnonzero(mined.reasons == REASONS.index("too_few_candidates")):
        assert len(unfiltered[row]) < selection.negatives + selection.min_rank - 1


@pytest.mark.parametrize("seed", range(15))
def test_dss_takes_half_from_the_top_and_the_rest_from_the_pool(seed):
    *_, selection = case = random_case(seed, method="dss", pool=10, seed=seed)
    mined, top = mine(*case).negatives, (selection.negatives + 1) // 2
    for found, pool in zip(mined, eligible(*case)[0], strict=True):
        found = found[found >= 0].tolist()
        assert len(set(found)) == min(selection.negatives, len(pool))
        assert found[:top] == pool[:top] and found == [row for row in pool[:10] if row in found]
    assert (mined == mine(*case).negatives).all()


@pytest.mark.parametrize("seed", range(20))
def test_the_cap_holds_at_both_ends_and_refuses_no_more_than_it_must(seed):
    _, relations, selection = case = random_case(seed, per_identity=[3, 9, 20][seed % 3])
    mined, identities = mine(*case), relations.reference_identities
    anchors, place = np.nonzero(mined.negatives >= 0)
    used = np.bincount(identities[np.r_[anchors, mined.negatives[anchors, place]]], minlength=identities.max() + 1)
    assert used.max() <= selection.per_identity
    for row, pool in enumerate(eligible(*case)[0]):
        found = mined.negatives[row][mined.negatives[row] >= 0].tolist()
        assert found == [other for other in pool if other in found]
        if len(found) < selection.negatives:
            full = used >= selection.per_identity
            assert mined.reasons[row] and (full[identities[row]] or full[identities[list({*pool} - {*found})]].all())


@pytest.mark.parametrize("seed", range(20))
def test_an_assignment_is_one_to_one_and_as_good_as_the_optimum(seed):
    table, relations, selection = random_case(seed, method="assignment")
    single = table, relations, Selection(**vars(selection) | {"negatives": 1})
    (lists, scores), first = eligible(*single), mine(*single).negatives[:, 0]
    costs = np.full(scores.shape, -1e4)
    for row, pool in enumerate(lists):
        costs[row, pool] = scores[row, pool]
    best = costs[linear_sum_assignment(costs, maximize=True)]
    assert len(set(first[first >= 0])) == (first >= 0).sum() >= (best > -1e4).sum() - 1
    if (first >= 0).sum() == (best > -1e4).sum():
        assert scores[first >= 0, first[first >= 0]].sum() >= best[best > -1e4].sum() - 0.1 * np.ptp(scores)
    mined = mine(table, relations, selection).negatives
    assert np.bincount(mined[mined >= 0]).max() <= selection.negatives
    for found, pool in zip(mined, lists, strict=True):
        found = found[found >= 0]
        assert set(found) <= set(pool) and len(set(relations.references.contents[found])) == len(found)


def test_ties_with_the_positive_pass_a_margin_of_0_but_not_the_band():
    points = np.array([[1.0, 0], [0.6, 0.8], [0.6, -0.8], [0.5, 0.9]])
    case = Embeddings(points, points), Relations(4, labels=list("aabc"))
    assert mine(*case, Selection(2, margin=0)).negatives[0].tolist() == [2, 3]
    assert mine(*case, Selection(2, "semi-hard")).negatives[0].tolist() == [3, -1]


def test_the_nearest_positive_of_a_large_label_sets_the_margin():
    points = np.random.default_rng(0).normal(size=(90, 4))
    case = Embeddings(points, points), Relations(90, labels=np.arange(90) % 3), Selection(4)
    assert mine(*case).negatives.tolist() == [found[:4] for found in eligible(*case)[0]]


@pytest.mark.parametrize("settings", [{"negatives": 0}, {"margin": -1}, {"band": 0}, {"max_score": np.nan}])
def test_impossible_settings(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Selection(**{"negatives": 1} | settings)
