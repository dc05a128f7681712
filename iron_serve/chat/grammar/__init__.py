"""Hold a reply to its tools, its schema and its thinking budget, token by token."""
