"""The Visual Genome Faster R-CNN of "bottom-up attention": ResNet-101 C4, with objects and attributes."""
