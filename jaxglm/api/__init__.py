"""`fit`, `Fit`, and the messages and tables that users see."""
