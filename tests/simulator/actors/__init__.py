"""Those who use the engine in a simulation: sagas, workers, agents, clients and operators."""
