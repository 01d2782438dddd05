"""Which way is better: the words for it, and what a metric's name says."""

import re

from trialwatch._core.names import in_snake_case
from trialwatch._core.text import did_you_mean

_DIRECTIONS = {
    spelling: f"{stem}imize"
    for stem in ("min", "max")
    for spelling in (stem, f"{stem}imize", f"{stem}imise")
}
_LOWER_IS_BETTER = re.compile(
    "loss(es)?|err(or)?s?|r?msl?e|mae|medae|s?mape|l1|l2|nll|ce|bce|kld?|ppl|perplexity|bp[bcd]|"
    "wer|cer|eer|ece|brier|fid|lpips|epe|dist(ance)?|divergence|regret|cost|latency|logloss"
)
_HIGHER_IS_BETTER = re.compile(
    r"acc(uracy)?\d*|top\d*|correct|hits?|match(es)?|em|f1|fbeta|precision|recall|sensitivity|"
    r"specificity|auc|auroc|auprc|ap\d*|map\d*|mrr|ndcg|m?iou|dice|jaccard|bleu\d*|rouge\w*|"
    r"meteor|cider|psnr|ssim|r2|mcc|kappa|pearsonr?|spearmanr?|corr(elation)?|sim(ilarity)?|"
    r"agreement|scores?|success|rewards?|returns?|quality"
)


def direction(word: object) -> str:
    """`minimize` or `maximize`."""
    spelling = str(getattr(word, "name", word)).strip().lower()  # Optuna's enum has a name
    if spelling not in _DIRECTIONS:
        hint = did_you_mean(word, ["minimize", "maximize"])
        raise ValueError(f"{word!r} is not a direction. {hint}")
    return _DIRECTIONS[spelling]


def usual_direction(key: str) -> bool | None:
    """Whether higher is better for a metric of this name, or None if its name does not tell."""
    words = re.findall(r"[a-z]+\d*", in_snake_case(key.removesuffix("/mean").rpartition("/")[2]))
    if {"neg", "negative", "minus", "inv", "inverse"} & set(words):
        return None
    if any(map(_LOWER_IS_BETTER.fullmatch, words)):  # first, for top1_error and brier_score
        return False
    return True if any(map(_HIGHER_IS_BETTER.fullmatch, words)) else None
