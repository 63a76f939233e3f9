"""The iterations that maximise an objective, and the derivative of their result."""
