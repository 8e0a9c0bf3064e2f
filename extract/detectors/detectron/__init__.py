"""Any Faster R-CNN of detectron2, which the user installs."""
