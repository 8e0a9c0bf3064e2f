"""Images in, arrays out: decoding, weights, detectors and backbones."""
