description: The device alone. All of its memory is usable, and a batch is prefilled in one pass
