"""FROST: fine-tunes a model with Softmax₁ attention, and evaluates the checkpoints."""
