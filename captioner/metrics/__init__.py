"""Caption metrics that equal the COCO toolkit's, and the CIDEr-D training reward."""

from featshard.captioner.metrics.evaluation import compare, evaluate
from featshard.captioner.metrics.ptb import ptb_tokenize
from featshard.captioner.metrics.report import Comparison, Difference, Interval, Report
from featshard.captioner.metrics.result_files import read_results
from featshard.captioner.metrics.reward import CiderReward
from featshard.captioner.metrics.settings import Settings

__all__ = [
    "CiderReward",
    "Comparison",
    "Difference",
    "Interval",
    "Report",
    "Settings",
    "compare",
    "evaluate",
    "ptb_tokenize",
    "read_results",
]
