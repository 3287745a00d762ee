"""tokenmill's BPE trainer splits text into words, counts them, and learns merges from that."""
