"""Plans how a model's operators and parameters are spread over devices. No torch."""
