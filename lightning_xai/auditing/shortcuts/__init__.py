"""What makes a model say one class: candidates, and the interventions that test them."""
