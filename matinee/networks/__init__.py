"""The parts of a network: inputs, torsos and heads."""
