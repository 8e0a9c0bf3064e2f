"""Each job as one function. torch and Ray are imported only by the jobs that need them."""

from featshard.pipelines.extraction import ExtractionReport, extract
from featshard.pipelines.pictures import show
from featshard.pipelines.reporting import Reporter

__all__ = ["ExtractionReport", "Reporter", "extract", "show"]
