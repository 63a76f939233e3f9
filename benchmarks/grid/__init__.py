"""A sweep of the public calls over shapes and inputs, each against its fastest peers."""
