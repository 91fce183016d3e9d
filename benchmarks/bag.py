"""A text encoder that trains in seconds on a CPU, so that planners can be compared over many runs."""

import re
from functools import cache
from itertools import accumulate, chain, pairwise
from zlib import crc32

import torch

BUCKETS = 8192


@cache
def features(text: str) -> list[int]:
    words = ["^", *re.findall(r"\w+|\?", text.lower())]
    return [crc32(feature.encode()) % BUCKETS for feature in [*words, *map(" ".join, pairwise(words))]]


class Bag(torch.nn.Module):
    """The mean of hashed words and word pairs, through one hidden layer."""

    def __init__(self) -> None:
        super().__init__()
        self.table = torch.nn.EmbeddingBag(BUCKETS, 64)
        self.head = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
        torch.nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, texts: list[str]) -> torch.Tensor:
        bags, device = [features(text) for text in texts], self.table.weight.device
        offsets = torch.tensor([0, *accumulate(map(len, bags[:-1]))], device=device)
        mean = self.table(torch.tensor(list(chain(*bags)), device=device), offsets)
        return mean + self.head(mean)
