"""Loss models, limits, replay and the decision."""
