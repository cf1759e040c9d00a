"""What the transports that play audio in real time share."""
