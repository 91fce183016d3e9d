"""What is hard: relations between rows, exact search, miners and batch planners. Plain arrays in, indices out."""

from hardneg.miners.assignment import Assignment, assign
from hardneg.miners.distractors import Distractors, Mix, question_vector
from hardneg.miners.errors import InputError
from hardneg.miners.graph import Graph
from hardneg.miners.neighbours import nearby_negatives, similar_negatives
from hardneg.miners.offline import REASONS, mine
from hardneg.miners.packing import pack
from hardneg.miners.peers import gather
from hardneg.miners.places import Places
from hardneg.miners.planners import DSS, GPS, Embeddings, Epoch, Planner, Random
from hardneg.miners.pool import SemiHard
from hardneg.miners.positives import sample_positives
from hardneg.miners.relations import NEGATIVE, POSITIVE, UNKNOWN, Relation, Relations
from hardneg.miners.sampler import HardBatches
from hardneg.miners.search import Approximate, Index, Metric, nearest
from hardneg.miners.selection import Selection
from hardneg.miners.sentences import SentenceBatches
from hardneg.miners.triplets import batch_hard, in_band, random_triplets, semi_hard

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
