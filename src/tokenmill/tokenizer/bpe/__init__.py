"""Our BPE trainer: split text into words, count them, and merge on the counts."""
