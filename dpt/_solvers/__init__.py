"""The projector as one operator, and solvers that know only operators."""
