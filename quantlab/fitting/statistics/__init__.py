"""What the float model shows on data: the inputs of its layers, and how much each matters."""
