"""The job that trains a captioner."""
