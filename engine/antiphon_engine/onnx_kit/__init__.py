"""What the models that run inside the server share: files, conversion and threads."""
