"""The public functions, and the registered ops that tracers see."""
