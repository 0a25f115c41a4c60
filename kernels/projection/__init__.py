"""The projector: one traversal for each family of back ends, specialised by rule and output."""
