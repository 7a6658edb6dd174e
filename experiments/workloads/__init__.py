"""What is trained or planned: models, their batches, and layer tables."""
