"""This package has the classes with which users declare sagas, and compiles those sagas for the engine."""
