"""What a model gets wrong, and what it relies on, as interventions show it."""
