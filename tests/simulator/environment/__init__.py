"""What the engine runs on in a simulation: time, threads and a database, all driven by one seed."""
