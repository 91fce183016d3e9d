"""Reports. Each is one HTML file, with no link to anything outside it."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

METRIC_LABELS = {"hardness": "hardest negative", "positive_score": "positive", "recall_at_1_percent": "R@1%"}
ABBREVIATIONS = {"mrr": "MRR", "ap": "AP", "auc": "AUC", "ciou": "cIoU"}


def label(metric: str) -> str:
    """Return a metric's name as people write it, such as `R@5` for `val/recall_at_5`."""
    name = metric.rpartition("/")[2]
    if name in METRIC_LABELS:
        return METRIC_LABELS[name]
    words = name.replace("recall_at_", "R@").split("_")
    return " ".join(ABBREVIATIONS.get(word, word) for word in words)


def page(template: str, **values: Any) -> bytes:
    """Fill in a Jinja template, and return the page in UTF-8.

    Args:
        template: The name of an HTML file in this folder.
        **values: The template's variables. Their text is escaped.
    """
    environment = Environment(loader=PackageLoader(__name__, ""), autoescape=True, undefined=StrictUndefined)
    environment.filters["label"] = label
    return environment.get_template(template).render(**values).encode()
