"""The tensors task: any model, on stored inputs."""
