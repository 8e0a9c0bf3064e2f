"""DETR, trained on COCO."""
