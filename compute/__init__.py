"""What the networks of extraction and of captioning share: devices, precision, memory and fast operators."""
