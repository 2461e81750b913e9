"""Other engines, each at its fastest, and each a contender of its own."""
