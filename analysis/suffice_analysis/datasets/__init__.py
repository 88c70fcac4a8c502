"""Problem loading, prompt rendering and grading."""
