"""What the tests share: servers on loopback, made-up corpora, and short ways to build."""
