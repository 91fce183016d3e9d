"""Reports: each is one HTML file, with no link to anything outside it."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

LABELS = {"hardness": "hardest negative", "positive_score": "positive", "recall_at_1_percent": "R@1%"}
WORDS = {"mrr": "MRR", "ap": "AP", "auc": "AUC", "ciou": "cIoU"}


def label(metric: str) -> str:
    """A metric's name as people write it."""
    name = metric.rpartition("/")[2]
    return LABELS.get(name) or " ".join(WORDS.get(word, word) for word in name.replace("recall_at_", "R@").split("_"))


def page(template: str, **values: Any) -> bytes:
    environment = Environment(loader=PackageLoader(__name__, ""), autoescape=True, undefined=StrictUndefined)
    environment.filters["label"] = label
    return environment.get_template(template).render(**values).encode()
