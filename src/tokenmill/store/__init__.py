"""A store: its layout, its content-addressed blobs, and the folders of its datasets."""
