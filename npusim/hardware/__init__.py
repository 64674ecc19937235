"""What an NPU is made of."""
