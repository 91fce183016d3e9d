"""Finds hard negatives, and plans batches around them. It takes plain arrays or tensors, and returns indices.

Where to start:

- `Relations` says which pairs are positive, negative or unknown. Every miner asks it.
- `nearest` and `Index` search vectors.
- `mine` finds negatives among all the references, as a `Selection` describes them.
- A `Planner`, such as `Graph` or `DSS`, decides which rows share a batch. `HardBatches` runs one for a `DataLoader`,
  and `SentenceBatches` for sentence-transformers.
- `batch_hard`, `semi_hard` and `random_triplets` choose negatives within one batch.
"""

from hardneg.miners.distributed import gather
from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError
from hardneg.miners.in_batch import batch_hard, in_band, random_triplets, semi_hard
from hardneg.miners.integrations.batch_sampler import HardBatches
from hardneg.miners.integrations.sentence_transformers import SentenceBatches
from hardneg.miners.negatives.assignment import assign
from hardneg.miners.negatives.distractors import Distractors, Mix, question_vector
from hardneg.miners.negatives.miner import REASONS
from hardneg.miners.negatives.neighbours import nearby_negatives, similar_negatives
from hardneg.miners.negatives.selection import Selection
from hardneg.miners.negatives.whole_table import mine
from hardneg.miners.planners.assignment import Assignment
from hardneg.miners.planners.base import Epoch, Planner
from hardneg.miners.planners.graph import Graph
from hardneg.miners.planners.packing import pack
from hardneg.miners.planners.random_batches import Random
from hardneg.miners.planners.sample4geo import DSS, GPS
from hardneg.miners.planners.semi_hard import SemiHard
from hardneg.miners.relations.places import Places
from hardneg.miners.relations.positives import sample_positives
from hardneg.miners.relations.relation import NEGATIVE, POSITIVE, UNKNOWN, Relation
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import Approximate, Index, Metric, nearest

__all__ = [
    "DSS",
    "GPS",
    "NEGATIVE",
    "POSITIVE",
    "REASONS",
    "UNKNOWN",
    "Approximate",
    "Assignment",
    "Distractors",
    "Embeddings",
    "Epoch",
    "Graph",
    "HardBatches",
    "Index",
    "InputError",
    "Metric",
    "Mix",
    "Places",
    "Planner",
    "Random",
    "Relation",
    "Relations",
    "Selection",
    "SemiHard",
    "SentenceBatches",
    "assign",
    "batch_hard",
    "gather",
    "in_band",
    "mine",
    "nearby_negatives",
    "nearest",
    "pack",
    "question_vector",
    "random_triplets",
    "sample_positives",
    "semi_hard",
    "similar_negatives",
]
