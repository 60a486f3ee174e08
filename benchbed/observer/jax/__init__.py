"""The events of JAX, and the steps of a loop around its gradients."""
