"""Answer formats: how a final answer is extracted and compared."""
