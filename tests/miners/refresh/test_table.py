"""The embedding table and its store."""

import numpy as np
import pytest
import torch

from hardneg.miners import DSS, Epoch, Relations
from hardneg.miners.refresh.store import IncompleteVersion, LocalStore
from hardneg.miners.refresh.table import EmbeddingTable


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_the_table_takes_repeats_and_refuses_partial_or_mixed_versions(kind):
    table = EmbeddingTable(DSS(), Epoch(1, 2, Relations(6, two_views=True)), LocalStore(6, "dot"))
    vectors = kind(np.arange(12.0).reshape(6, 2, 1))
    for _ in range(2):
        table.write_embeddings("old", 4, vectors[4:])
        table.write_embeddings("old", 0, vectors[:4])
        np.testing.assert_array_equal(table.embeddings("old").references, vectors[:, 1])
    table.write_embeddings("new", 0, vectors[:4])
    for read in (lambda: table.embeddings("new"), lambda: table.embeddings("old"), lambda: table.plan(1, 2, "new")):
        with pytest.raises(IncompleteVersion):
            read()
