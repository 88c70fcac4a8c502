"""The async driver of the state machine."""
