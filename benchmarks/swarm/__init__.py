"""Measures scheduling with real workers, and redraws the plots and tables of `docs/operate/tuning.md`."""
