from dataclasses import replace

import numpy as np
import pytest

from hardneg.miners import (
    DSS,
    GPS,
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    Embeddings,
    Epoch,
    Graph,
    InputError,
    Places,
    Random,
    Relations,
    pack,
)
from hardneg.miners.planners import graph, packing
from hardneg.miners.planners.packing import BatchPacker
from tests.pairs import random_relations


def rng(seed=0):
    return np.random.default_rng(seed)


def as_lists(batches):
    return [batch.tolist() for batch in batches]


def test_an_anchor_brings_its_hardest_half_and_a_draw_from_the_rest():
    size, drawn = 2000, set()
    lists = (np.arange(size)[:, None] + np.arange(1, 17)) % size
    offsets = [(batch - batch[0]) % size for batch in pack(Relations(size, two_views=True), 9, rng(), lists, k=8)]
    whole = [offset for offset in offsets if offset.max() <= 16]
    assert len(whole) > 30
    for offset in whole:
        drawn |= set(offset[5:].tolist())
    assert sum(offset[:5].tolist() == [0, 1, 2, 3, 4] for offset in whole) == len(whole)
    assert drawn == set(range(5, 17))


@pytest.mark.parametrize("seed", range(20))
def test_batches_are_full_and_compiled_code_packs_the_same(seed, monkeypatch):
    relations, plans = random_relations(seed, size=200), []
    lists = rng(seed).integers(-1, 200, (200, 12))
    for worth in (np.inf, 0):
        monkeypatch.setattr(packing._compiler, "worth", worth)
        plans.append(as_lists(pack(relations, 16, rng(seed), lists, k=7)))
    assert plans[0] == plans[1]
    batches = np.array(plans[0])
    assert batches.shape[1] == 16
    if relations.two_views:
        assert len(np.unique(batches)) == batches.size >= 176
        assert all(len(set(relations.references.contents[batch])) == 16 for batch in batches)
    else:
        assert (relations.between(batches[:, ::2], batches[:, 1::2]) == POSITIVE).all()
        assert len(np.unique(batches[:, ::2])) == batches.size // 2


def test_a_reference_too_frequent_to_keep_apart_is_spread_and_not_dropped():
    relations = Relations(1000, two_views=True, reference_content=["thanks"] * 500 + list(range(500)))
    batches = pack(relations, 20, rng())
    assert len(batches) >= 48 and max((batch < 500).sum() for batch in batches) <= 14


@pytest.mark.parametrize("seed", range(10))
def test_every_batch_of_labelled_items_has_positives_and_negatives(seed):
    relations = Relations(12, labels=np.arange(12) // 4)
    batches = Random().plan(Epoch(1, 4, relations, seed))
    assert len(batches) >= 2 and all({POSITIVE, NEGATIVE} <= set(relations.among(b).flat) for b in batches)


@pytest.mark.parametrize("seed", range(5))
def test_where_only_reviewed_pairs_are_negatives_they_share_a_batch(seed):
    relations = Relations(2000, labels=np.arange(2000) // 4, verdicts={(7, 1500): NEGATIVE}, otherwise=UNKNOWN)
    assert any({7, 1500} <= set(batch) for batch in Random().plan(Epoch(1, 16, relations, seed)))


def test_fewer_rows_than_a_batch_make_one_batch():
    (batch,) = Random().plan(Epoch(1, 128, Relations(5, two_views=True)))
    assert sorted(batch) == [0, 1, 2, 3, 4]


def test_epochs_differ_and_repeat():
    relations = Relations(32, two_views=True)
    first, again, second = (as_lists(Random().plan(Epoch(number, 8, relations))) for number in (1, 1, 2))
    assert first == again != second


def test_gps_batches_are_close_on_the_ground_and_dss_starts_with_them():
    places = Places.from_degrees(rng().uniform(25, 49, 2000), rng(1).uniform(-125, -67, 2000))
    epoch = Epoch(1, 32, Relations(2000, two_views=True, places=places))

    def spread(planner):
        return np.mean([np.sort(places.metres(b[:, None], b))[:, 1:4].mean() for b in planner.plan(epoch)])

    assert spread(GPS()) < spread(Random()) / 2
    assert as_lists(DSS(warmup="gps").plan(epoch)) == as_lists(GPS().plan(epoch))


def test_dss_follows_the_papers_schedule_and_sizes():
    planner = DSS(warmup="gps")
    assert [epoch for epoch in range(1, 15) if planner.refreshes(epoch)] == [5, 9, 13]
    assert [planner.stage(epoch) for epoch in (4, 5)] == ["gps", "dss"]
    assert planner.sizes(128) == (64, 128)


def test_bad_planners():
    with pytest.raises(InputError, match=r"k \(9\) cannot exceed pool \(8\)"):
        DSS(k=9, pool=8)
    with pytest.raises(InputError, match="refresh_every must be at least 1"):
        DSS(refresh_every=0)
    with pytest.raises(InputError, match="need positions"):
        DSS(warmup="gps").check(Epoch(1, 4, Relations(8, two_views=True)))
    with pytest.raises(InputError, match="No row has a positive"):
        Random().plan(Epoch(1, 4, Relations(8, labels=range(8))))


def lists_of(planner, epoch, points):
    return planner.search(epoch, Embeddings(points, points, "euclidean"), np.arange(len(points)))


def test_the_graph_planner_puts_most_rows_with_their_hardest_negative_and_dss_few():
    points, epoch = np.random.default_rng(0).normal(size=(4096, 8)), Epoch(5, 128, Relations(4096, two_views=True))
    shares = []
    for planner in (Graph(), DSS()):
        batches, batch_of = planner.plan(epoch, lists := lists_of(planner, epoch, points)), np.full(4096, -1)
        batch_of[np.stack(batches)] = np.arange(32)[:, None]
        assert batch_of.min() == 0
        shares.append((batch_of == batch_of[lists[:, 0]]).mean())
    assert shares[0] > 0.8 and shares[1] < 0.4


@pytest.mark.parametrize("seed", range(20))
def test_graph_batches_are_seeded_full_and_keep_identities_apart_compiled_or_not(seed, monkeypatch):
    relations, points = random_relations(seed, size=200), np.random.default_rng(seed).normal(size=(200, 3))
    planner, epoch = Graph(group=[2, 6, 64][seed % 3], per_identity=[None, 3][seed % 2]), Epoch(2, 8, relations, seed)
    lists, plans = lists_of(planner, epoch, points), []
    for worth in (np.inf, 0):
        monkeypatch.setattr(graph._compiler, "worth", worth)
        plans.append(np.stack(planner.plan(epoch, lists)))
    np.testing.assert_array_equal(*plans)
    assert not np.array_equal(plans[0], planner.plan(replace(epoch, number=3), lists))
    anchors = plans[0] if relations.two_views else plans[0][:, ::2]
    assert plans[0].shape[1] == 8 and len(np.unique(anchors)) == anchors.size
    assert len(plans[0]) >= len(Random().plan(epoch)) - 1
    assert all(len(set(kinds)) == len(kinds) for kinds in BatchPacker(relations, 8, epoch.rng()).groups[anchors])


def test_the_cap_per_identity_keeps_a_hub_from_gathering_everyone():
    epoch, lists = Epoch(2, 16, Relations(256, two_views=True)), np.where(np.arange(256) < 16, 0, -1)[:, None]
    with_hub = [
        next((rows < 16).sum() for rows in Graph(per_identity=cap).plan(epoch, lists) if 0 in rows) for cap in (None, 2)
    ]
    assert with_hub[0] == 16 and with_hub[1] < 8
