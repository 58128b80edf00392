"""From a source to a split data set: reading, decoding, finding siblings, and splitting."""
