"""Several ranks: messages between them, and one policy divided among them."""
