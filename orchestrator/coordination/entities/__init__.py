"""This package holds entities: state under a key, whose handlers run one at a time."""
