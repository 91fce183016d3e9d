"""What is hard: relations between rows, exact search, and batch planners. Plain arrays in, indices out."""

from hardneg.miners.errors import InputError
from hardneg.miners.neighbours import nearby_negatives, similar_negatives
from hardneg.miners.packing import pack
from hardneg.miners.places import Places
from hardneg.miners.planners import DSS, GPS, Embeddings, Epoch, Planner, Random
from hardneg.miners.positives import sample_positives
from hardneg.miners.relations import NEGATIVE, POSITIVE, UNKNOWN, Relation, Relations
from hardneg.miners.search import Metric, nearest

__all__ = [
    "DSS",
    "GPS",
    "NEGATIVE",
    "POSITIVE",
    "UNKNOWN",
    "Embeddings",
    "Epoch",
    "InputError",
    "Metric",
    "Places",
    "Planner",
    "Random",
    "Relation",
    "Relations",
    "nearby_negatives",
    "nearest",
    "pack",
    "sample_positives",
    "similar_negatives",
]
